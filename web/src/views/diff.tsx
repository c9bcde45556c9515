import type { Noted, Table } from "../content";
import { across, Chart, linearAxis, useWidth } from "../parts/chart";
import { Notes, PhaseLegend } from "../parts/controls";
import { type Finding, FindingCard } from "../parts/finding";
import { PhaseBar } from "../parts/phase-bar";
import { DataTable } from "../parts/table";
import { duration, percent, sum } from "../units";

interface Side {
  title: string;
  name: string;
  phases: number[];
  run_means_ns: number[];
  findings: Finding[];
}

interface Diff extends Noted {
  verdict: "slower" | "faster" | "no_change" | "unknown";
  headline: string;
  details: string[];
  change: number | null;
  change_low: number | null;
  change_high: number | null;
  confidence: number;
  threshold: number | null;
  per_step: boolean;
  sides: Side[];
  tables: Table[];
  caveat: string;
}

const INTERVAL_HEIGHT = 96;
const TONES = { slower: "worse", faster: "better", no_change: "", unknown: "" };

export function DiffView({ view }: { view: Diff }) {
  const longest = Math.max(...view.sides.map((side) => sum(side.phases)));
  return (
    <>
      <section class="card verdict" aria-label="Verdict">
        <h2 class={TONES[view.verdict]}>{view.headline}</h2>
        {view.details.map((detail) => (
          <p key={detail}>{detail}</p>
        ))}
        <Notes notes={view.notes} />
        <Interval view={view} />
      </section>
      {longest > 0 && (
        <section class="card" aria-label="Phases before and after">
          <PhaseLegend />
          {view.sides.map((side) => (
            <div key={side.title} class="side">
              <p>
                <b>
                  {side.title}: {duration(sum(side.phases))}
                </b>{" "}
                <span class="quiet">
                  {side.name}
                  {side.run_means_ns.length > 1 && `; its runs took ${side.run_means_ns.map(duration).join(", ")}`}
                </span>
              </p>
              <PhaseBar phases={side.phases} scale={longest} />
            </div>
          ))}
        </section>
      )}
      <section class="aligned">
        {view.tables.map((table, at) => (
          <DataTable key={table} table={table} prefix={`${at}.`} firstRows={8} />
        ))}
      </section>
      <p class="quiet">{view.caveat}</p>
      {view.sides.toReversed().map((side) => (
        <section key={side.title} aria-label={`Findings ${side.title.toLowerCase()}`}>
          <div class="heading">
            <h2>Findings {side.title.toLowerCase()}</h2>
            <p class="quiet">
              {side.findings.length ? side.run_means_ns.length > 1 && "Of this side's first run." : "None."}
            </p>
          </div>
          {side.findings.map((finding) => (
            <FindingCard key={finding} finding={finding} isPerStep={view.per_step} />
          ))}
        </section>
      ))}
    </>
  );
}

function Interval({ view }: { view: Diff }) {
  const [element, width] = useWidth();
  const { change, change_low: low, change_high: high, threshold } = view;
  if (change === null || low === null || high === null) return null;
  const [least, most] = [Math.min(low, 0), Math.max(high, threshold ?? 0)];
  const room = 0.1 * (most - least) || 0.01;
  const x = linearAxis("Change in step time", ["%", 0.01], [least - room, most + room], across(width));
  const mark = (share: number, text: string, y: number) => (
    <>
      <path class="guide" d={`M${x.scale(share)} ${y + 3}V54`} />
      <text x={x.scale(share)} y={y} text-anchor="middle">
        {text}
      </text>
    </>
  );
  return (
    <div ref={element}>
      <Chart
        label={`The change and its ${percent(view.confidence)} interval`}
        width={width}
        height={INTERVAL_HEIGHT}
        x={x}
      >
        {mark(0, "no change", 11)}
        {threshold !== null && mark(threshold, "gate", 25)}
        <g class={`interval ${TONES[view.verdict]}`}>
          <path d={`M${x.scale(low)} 40H${x.scale(high)}`} />
          <circle cx={x.scale(change)} cy={40} r={6} />
        </g>
      </Chart>
    </div>
  );
}
