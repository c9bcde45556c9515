import { change, parameter } from "../address";
import type { Tables } from "../content";
import { barAxis, Chart, linearAxis, Readout, upwards, useCursor, useWidth, WIDEST_BAR } from "../parts/chart";
import { Notes, Swatch } from "../parts/controls";
import { count, duration, sum, timeUnit } from "../units";
import { TablesView } from "./tables";

interface RankBar {
  /** The bar shows this rank, which is the latest of those from `first` to `last`. */
  rank: number;
  first: number;
  last: number;
  is_late: boolean;
  /** The parts of its step are those of `PARTS`. */
  parts: number[];
}

interface Ranks extends Tables {
  headline: string;
  bars: RankBar[];
}

const HEIGHT = 280;
const PARTS = [
  { name: "own work", colour: "var(--link)" },
  { name: "exposed transfer", colour: "#e0a030" },
  { name: "waiting for other ranks", colour: "#9aa1ad" },
  { name: "unmatched: waiting or transfer", colour: "#a58ac9" },
];

export function RanksView({ view }: { view: Ranks }) {
  return (
    <>
      {view.headline && <h2>{view.headline}</h2>}
      <Notes notes={view.notes} />
      {view.bars.length > 1 && <RankChart bars={view.bars} />}
      <TablesView view={{ ...view, notes: [] }} />
    </>
  );
}

function RankChart({ bars }: { bars: RankBar[] }) {
  const [element, width] = useWidth();
  const { position, move } = useCursor(bars.findIndex(({ rank }) => `rank:${rank}` === parameter("select")));
  const choose = (at: number) => change({ select: `rank:${bars[at]?.rank}` });
  const top = 1.08 * Math.max(...bars.map((bar) => sum(bar.parts))) || 1;
  const x = barAxis("Rank", bars, width);
  const y = linearAxis("Mean step", timeUnit(top), [0, top], upwards(HEIGHT));
  const half = Math.min(0.42 * (x.scale(1) - x.scale(0)), WIDEST_BAR / 2);
  const cursor = {
    count: bars.length,
    position,
    move,
    choose,
    nearest: (at: number) => Math.floor(x.scale.invert(at)),
  };
  const pointed = bars[position ?? -1];
  return (
    <div class="card">
      <div class="legend">
        {PARTS.filter((_, part) => bars.some((bar) => bar.parts[part])).map(({ name, colour }) => (
          <Swatch key={name} colour={colour}>
            {name}
          </Swatch>
        ))}
        {bars.some((bar) => bar.is_late) && <span class="marked">● late: the others wait for it</span>}
      </div>
      <div ref={element}>
        <Chart label="Each rank's step" width={width} height={HEIGHT} x={x} y={y} cursor={cursor}>
          {bars.map((bar, at) => {
            const middle = x.scale(at + 0.5);
            const edge = (parts: number) => y.scale(sum(bar.parts.slice(0, parts)));
            return (
              <g key={bar.rank} class="rank-bar">
                {PARTS.map(({ name, colour }, part) => (
                  <path
                    key={name}
                    fill={colour}
                    d={`M${middle - half} ${edge(part)}h${2 * half}V${edge(part + 1)}h${-2 * half}Z`}
                  />
                ))}
                {bar.is_late && <circle class="marked" cx={middle} cy={edge(PARTS.length) - 7} r={4} />}
              </g>
            );
          })}
          {position !== null && <path class="cursor" d={`M${x.scale(position + 0.5)} ${y.scale(0)}V${y.scale(top)}`} />}
        </Chart>
      </div>
      <Readout hint="Point at a rank, or use the arrow keys.">{pointed && <Described bar={pointed} />}</Readout>
    </div>
  );
}

function Described({ bar }: { bar: RankBar }) {
  return (
    <>
      <b>
        Rank {count(bar.rank)}: {duration(sum(bar.parts))}
      </b>
      {bar.first < bar.last && (
        <span class="quiet">
          the latest of ranks {count(bar.first)} to {count(bar.last)}
        </span>
      )}
      {PARTS.map(
        ({ name, colour }, part) =>
          !!bar.parts[part] && (
            <Swatch key={name} colour={colour}>
              {name} {duration(bar.parts[part] ?? 0)}
            </Swatch>
          ),
      )}
    </>
  );
}
