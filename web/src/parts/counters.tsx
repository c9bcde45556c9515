// The machine's counters, each as a strip that shares the axis and the cursor of the chart above it.
import { count, percent, size } from "../units";
import type { Axis } from "./chart";

export interface Counter {
  label: string;
  unit: string;
  is_trouble: boolean;
  /** There is one for each bar of the chart, and it is null where nothing was read. */
  values: (number | null)[];
}

interface Props {
  x: Axis;
  width: number;
  position: number | null;
  move: (position: number) => void;
}

const [HEIGHT, LABEL_HEIGHT] = [46, 18];

export function reading(unit: string, value: number): string {
  if (unit === "share") return percent(value);
  if (unit === "bytes/s") return `${size(Math.round(value))}/s`;
  return unit === "count" ? count(value, Number.isInteger(value) ? 0 : 1) : `${count(value)} ${unit}`;
}

export function Counters({ counters, ...shared }: Props & { counters: Counter[] }) {
  return counters.length && shared.width ? (
    <section class="counters" aria-label="The machine beside these steps">
      {counters.map((counter) => (
        <Strip key={counter.label} counter={counter} {...shared} />
      ))}
    </section>
  ) : null;
}

function Strip({ counter, x, width, position, move }: Props & { counter: Counter }) {
  const { label, unit, values } = counter;
  const highest = Math.max(...values.map((value) => value ?? 0));
  const y = (value: number) =>
    HEIGHT - 1 - ((HEIGHT - 1 - LABEL_HEIGHT) * value) / (unit === "share" ? 1 : highest || 1);
  const area = values.map((value, at) =>
    value ? `M${x.scale(at)} ${y(0)}V${y(value)}H${x.scale(at + 1)}V${y(0)}Z` : "",
  );
  const pointed = position === null ? undefined : values[position];
  const figure =
    pointed === undefined ? `up to ${reading(unit, highest)}` : pointed === null ? "not read" : reading(unit, pointed);
  const point = (event: PointerEvent) => {
    const at = x.scale.invert(event.clientX - (event.currentTarget as Element).getBoundingClientRect().left);
    move(Math.max(0, Math.min(values.length - 1, Math.floor(at))));
  };
  const [left, right] = [x.scale(0), x.scale(values.length)];
  return (
    <svg
      class="chart"
      role="img"
      aria-label={`${label}: ${figure}`}
      width={width}
      height={HEIGHT}
      onPointerMove={point}
    >
      <text x={left} y={13}>
        {label}: {figure}
      </text>
      <path class={counter.is_trouble ? "marked" : "level"} d={area.join("")} shape-rendering="crispEdges" />
      <path class="axis" d={`M${left} ${y(0)}H${right}`} />
      {position !== null && <path class="cursor" d={`M${x.scale(position + 0.5)} ${y(0)}V${LABEL_HEIGHT}`} />}
    </svg>
  );
}
