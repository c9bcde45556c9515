import { useState } from "preact/hooks";
import { content, type Noted, type Table } from "../content";
import { type Axis, barAxis, Chart, linearAxis, Readout, upwards, useWidth, WIDEST_BAR } from "../parts/chart";
import { Lead, Notes, PhaseLegend, Reduction, Swatch, Switch } from "../parts/controls";
import { type Counter, Counters } from "../parts/counters";
import { DataTable } from "../parts/table";
import { phaseColour } from "../parts/theme";
import { count, duration, sum, timeUnit } from "../units";

interface StepBar {
  first: number;
  last: number;
  kind: string;
  phases: number[];
  slowest_ns: number;
  warmup: boolean;
  window: boolean;
  stalls: number;
}

interface Steps extends Noted {
  lead: string;
  is_reduced: boolean;
  bars: StepBar[];
  counters: Counter[];
  kind: string;
  median_ns: number | null;
  ceiling_ns: number;
  /** This is null where an empty table would wrongly say that no step was far slower. */
  stalls: Table | null;
}

const HEIGHT = 340;

export function StepsView({ view }: { view: Steps }) {
  const [element, width] = useWidth();
  const [fitsAll, setFitsAll] = useState(false);
  const [position, move] = useState<number | null>(null);
  const { bars } = view;
  const slowest = Math.max(...bars.map((bar) => bar.slowest_ns));
  const top = 1.04 * (fitsAll ? slowest : view.ceiling_ns) || 1;
  const x = barAxis("Step", bars, width);
  const y = linearAxis("Step time", timeUnit(top), [0, top], upwards(HEIGHT));
  y.scale.clamp(true);
  const cursor = { count: bars.length, position, move, nearest: (at: number) => Math.floor(x.scale.invert(at)) };
  const pointed = bars[position ?? -1];
  const has = (mark: (bar: StepBar) => unknown) => bars.some(mark);
  return (
    <>
      <div class="controls">
        <Lead text={view.lead} />
        {slowest > view.ceiling_ns && <Switch label="Fit the slowest step" isOn={fitsAll} set={setFitsAll} />}
      </div>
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
        <Readout hint="Point at a step, or use the arrow keys.">{pointed && <Described bar={pointed} />}</Readout>
        <Counters counters={view.counters} x={x} width={width} position={position} move={move} />
      </div>
      {view.is_reduced && <Reduction file="steps.parquet --table steps">Steps were averaged.</Reduction>}
      {view.stalls && <h2>Stalls</h2>}
      {view.stalls?.total === 0 && <p class="quiet">No step was far slower than those around it.</p>}
      {!!view.stalls?.total && <DataTable table={view.stalls} label="Stalls" firstRows={10} />}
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
  const box = (low: number, high: number, gap = inset) =>
    `M${left + gap} ${y.scale(low)}H${right - gap}V${y.scale(high)}H${left + gap}Z`;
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
      {view.is_reduced && <path class="axis" d={`M${left} ${tip}H${right}`} />}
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
