import { change, parameter } from "../address";
import { content, type Tables, viewData } from "../content";
import {
  type Axis,
  barAxis,
  Chart,
  linearAxis,
  Readout,
  upwards,
  useCursor,
  useWidth,
  WIDEST_BAR,
} from "../parts/chart";
import { Lead, Notes, OtherRank, PhaseLegend, Reduction, Swatch, Switch } from "../parts/controls";
import { type Counter, Counters, reading } from "../parts/counters";
import { PhaseBar } from "../parts/phase-bar";
import { phaseColour } from "../parts/theme";
import { Link } from "../selection/link";
import { layoutOf } from "../timeline/finding";
import { count, duration, signed, sum, timeUnit } from "../units";
import { TablesBelow } from "./tables";

interface StepBar {
  first: number;
  last: number;
  kind: string;
  phases: number[];
  slowest_ns: number;
  slowest_step: number | null;
  warmup: boolean;
  window: boolean;
  stalls: number;
}

interface Steps extends Tables {
  is_reduced: boolean;
  bars: StepBar[];
  counters: Counter[];
  kind: string;
  median_ns: number | null;
  ceiling_ns: number;
  slowest: { step: number; text: string } | null;
  /** The phases of a mean steady step, for each kind of step. */
  usual: Record<string, number[]>;
  has_no_stall: boolean;
  rank: number;
}

const HEIGHT = 340;

export function StepsView({ view }: { view: Steps }) {
  const [element, width] = useWidth();
  const [{ bars }, fitsAll] = [view, parameter("fit")];
  const { position, move } = useCursor(barOf(view, Number(parameter("select").match(/^step:(\d+)$/)?.[1])));
  const choose = (at: number) => change({ select: `step:${bars[at]?.slowest_step ?? bars[at]?.first}` });
  const slowest = Math.max(...bars.map((bar) => bar.slowest_ns));
  const top = 1.04 * (fitsAll ? slowest : view.ceiling_ns) || 1;
  const x = barAxis("Step", bars, width);
  const y = linearAxis("Step time", timeUnit(top), [0, top], upwards(HEIGHT));
  y.scale.clamp(true);
  const cursor = {
    count: bars.length,
    position,
    move,
    choose,
    nearest: (at: number) => Math.floor(x.scale.invert(at)),
  };
  const pointed = bars[position ?? -1];
  const has = (mark: (bar: StepBar) => unknown) => bars.some(mark);
  return (
    <>
      <div class="controls">
        <Lead text={view.lead} />
        {slowest > view.ceiling_ns && <Switch label="Fit the slowest step" name="fit" />}
      </div>
      {view.slowest && (
        <p>
          The slowest steady step is{" "}
          <Link kind="step" name={String(view.slowest.step)}>
            step {count(view.slowest.step)}
          </Link>
          . It {view.slowest.text}
        </p>
      )}
      <Notes notes={view.notes} />
      <div class="card">
        <PhaseLegend>
          {has((bar) => bar.warmup) && <Swatch colour="var(--warmup)">warm-up</Swatch>}
          {has((bar) => bar.window && !bar.warmup) && (
            <Swatch colour="var(--window)">window: slowed by the profiler</Swatch>
          )}
          {has((bar) => bar.stalls) && <span class="marked">● stall</span>}
          {has((bar) => bar.slowest_ns > top) && <span>▲ off the scale</span>}
          {has((bar) => bar.kind !== view.kind) && (
            <span>
              paler: {[...new Set(bars.map((bar) => bar.kind))].filter((kind) => kind !== view.kind).join(", ")}
            </span>
          )}
          <span>┄ median {view.median_ns !== null && duration(view.median_ns)}</span>
        </PhaseLegend>
        <div ref={element}>
          <Chart label="Step times" width={width} height={HEIGHT} x={x} y={y} cursor={cursor}>
            {bars.map((bar, at) => (
              <Bar key={bar} bar={bar} left={x.scale(at)} right={x.scale(at + 1)} y={y} top={top} view={view} />
            ))}
            {view.median_ns !== null && (
              <path class="guide" d={`M${x.scale(0)} ${y.scale(view.median_ns)}H${x.scale(bars.length)}`} />
            )}
            {position !== null && (
              <path class="cursor" d={`M${x.scale(position + 0.5)} ${y.scale(0)}V${y.scale(top)}`} />
            )}
          </Chart>
        </div>
        <Readout hint="Point at a step, or use the arrow keys. A click or Enter selects it.">
          {pointed && <Described bar={pointed} />}
        </Readout>
        <Counters counters={view.counters} x={x} width={width} position={position} move={move} />
      </div>
      {view.is_reduced && <Reduction file="steps.parquet --table steps">Steps were averaged.</Reduction>}
      {view.has_no_stall && <p class="quiet">No step was far slower than those around it.</p>}
      <TablesBelow tables={view.tables} firstRows={10} />
    </>
  );
}

const barOf = ({ bars }: Steps, step: number) => bars.findIndex((bar) => bar.first <= step && step <= bar.last);

/** Holds a step against a usual one, and says what the machine did meanwhile. */
export function StepDetails({ step }: { step: number }) {
  const view = viewData<Steps>("steps");
  const table = view?.tables.at(-1);
  const cells = table?.rows.find(([number]) => number === step);
  const cell = (key: string) => cells?.[table?.columns.findIndex((column) => column.key === key) ?? -1];
  const [phases, usual] = [
    content.phases.map((phase) => Number(cell(`${phase}_ns`) ?? 0)),
    view?.usual[String(cell("kind"))],
  ];
  const readings = view?.counters.flatMap(({ label, unit, values }) => {
    const value = values[barOf(view, step)];
    return typeof value === "number" ? `${label} ${reading(unit, value)}` : [];
  });
  const longest = Math.max(sum(phases), sum(usual ?? []));
  const [stalls] = view?.tables.filter(({ title }) => title === "Stalls") ?? [];
  const stalled = stalls?.rows.find(([number]) => number === step)?.[
    stalls.columns.findIndex(({ key }) => key === "rank")
  ];
  if (typeof stalled === "number" && stalled !== view?.rank) {
    return (
      <p class="quiet">
        This stall is rank {stalled}'s, and the page's steps and timelines are rank {view?.rank}'s.{" "}
        <OtherRank rank={stalled} />
      </p>
    );
  }
  return (
    <>
      {usual && (
        <section class="against" aria-label="Against a usual step">
          <span>This step</span>
          <PhaseBar phases={phases} scale={longest} />
          <span>A mean step</span>
          <PhaseBar phases={usual} scale={longest} />
          <span>Difference</span>
          <div class="legend">
            {content.phases.map((phase, at) => (
              <Swatch key={phase} colour={phaseColour(phase)}>
                {phase} {signed((phases[at] ?? 0) - (usual[at] ?? 0), duration)}
              </Swatch>
            ))}
          </div>
        </section>
      )}
      {!!readings?.length && <p class="quiet">The machine at that time: {readings.join(", ")}.</p>}
      {!layoutOf(String(step)) && (
        <p class="quiet">
          The page has no timeline of this step. It has those of the slowest steps and of recorded ones.
        </p>
      )}
    </>
  );
}

interface BarProps {
  bar: StepBar;
  left: number;
  right: number;
  y: Axis;
  top: number;
  view: Steps;
}

function Bar({ bar, left, right, y, top, view }: BarProps) {
  const inset = right - left > 5 ? Math.max((right - left) * 0.08, (right - left - WIDEST_BAR) / 2) : 0;
  // A box that is narrower than a pixel may not be drawn at all.
  const box = (low: number, high: number, gap = inset) =>
    `M${left + gap} ${y.scale(low)}h${Math.max(right - left - 2 * gap, 1)}V${y.scale(high)}H${left + gap}Z`;
  const [middle, tip] = [(left + right) / 2, y.scale(bar.slowest_ns)];
  const shade = bar.warmup ? "warmup" : bar.window ? "window" : null;
  return (
    <g class="step-bar" shape-rendering={inset ? "auto" : "crispEdges"}>
      {shade && <path class={shade} fill={`var(--${shade})`} d={box(0, top, 0)} shape-rendering="crispEdges" />}
      {content.phases.map((phase, at) => (
        <path
          key={phase}
          fill={phaseColour(phase)}
          opacity={bar.kind === view.kind ? 1 : 0.45}
          d={box(sum(bar.phases.slice(0, at)), sum(bar.phases.slice(0, at + 1)))}
        />
      ))}
      {view.is_reduced && (
        <path class="axis slowest" d={`M${middle} ${y.scale(sum(bar.phases))}V${tip}`} shape-rendering="auto" />
      )}
      {bar.slowest_ns > top && <path class="beyond" d={`M${middle - 4} ${tip - 1}h8l-4 -7Z`} shape-rendering="auto" />}
      {bar.stalls > 0 && (
        <circle class="marked" cx={middle} cy={tip - (bar.slowest_ns > top ? -6 : 6)} r={3.5} shape-rendering="auto" />
      )}
    </g>
  );
}

function Described({ bar }: { bar: StepBar }) {
  const marks = [bar.kind, bar.warmup && "warm-up", bar.window && "in a window", bar.stalls > 0 && "stall"];
  const isOne = bar.first === bar.last;
  return (
    <>
      <b>
        {isOne ? `Step ${count(bar.first)}: ` : `Steps ${count(bar.first)} to ${count(bar.last)}: mean `}
        {duration(sum(bar.phases))}
        {!isOne && `, slowest ${duration(bar.slowest_ns)}`}
      </b>
      <span class="quiet">{marks.filter(Boolean).join(", ")}</span>
      {content.phases.map((phase, at) => (
        <Swatch key={phase} colour={phaseColour(phase)}>
          {phase} {duration(bar.phases[at] ?? 0)}
        </Swatch>
      ))}
    </>
  );
}
