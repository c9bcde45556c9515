// The frame of every chart: its size, labelled axes, and a cursor that the pointer or the arrow keys move.
import { type ScaleContinuousNumeric, scaleLinear } from "d3-scale";
import type { ComponentChildren, RefObject } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { count } from "../units";

export const MARGIN = { top: 28, right: 14, bottom: 42, left: 56 };
export const WIDEST_BAR = 90;

export interface Axis {
  scale: ScaleContinuousNumeric<number, number>;
  title: string;
  ticks: [value: number, label: string][];
}

export function useWidth(): [RefObject<HTMLDivElement | null>, number] {
  const element = useRef<HTMLDivElement>(null);
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const measure = () => setWidth(element.current?.clientWidth ?? 0);
    const observer = new ResizeObserver(measure);
    if (element.current) observer.observe(element.current);
    measure();
    return () => observer.disconnect();
  }, []);
  return [element, width];
}

export const across = (width: number): [number, number] => [MARGIN.left, width - MARGIN.right];
export const upwards = (height: number): [number, number] => [height - MARGIN.bottom, MARGIN.top];

/** Ticks fall on round numbers of the unit, such as MiB, which need not be round in the values. */
export function linearAxis(
  title: string,
  [unit, size]: [string, number],
  domain: [number, number],
  range: [number, number],
): Axis {
  const inUnits = scaleLinear(
    domain.map((value) => value / size),
    range,
  );
  const wanted = Math.max(2, Math.abs(range[1] - range[0]) / (range[1] > range[0] ? 110 : 55));
  const label = inUnits.tickFormat(wanted);
  const ticks = inUnits.ticks(wanted).map((value): [number, string] => [value * size, label(value)]);
  return { scale: scaleLinear(domain, range), title: unit ? `${title}, ${unit}` : title, ticks };
}

/** The axis counts bars, and labels each with the number of the first step or rank that it stands for. */
export function barAxis(title: string, bars: { first: number }[], width: number): Axis {
  const scale = scaleLinear([0, bars.length], across(width));
  const ticks = scale.ticks(Math.max(2, width / 110)).flatMap((at): Axis["ticks"] => {
    const bar = bars[at];
    return bar ? [[at + 0.5, count(bar.first)]] : [];
  });
  return { scale, ticks, title };
}

interface Cursor {
  position: number | null;
  move: (position: number | null) => void;
}

/** The cursor rests on what was chosen, which is -1 for nothing, until the pointer or a key moves it. */
export function useCursor(chosen: number): Cursor {
  const [pointed, move] = useState<number | null>(null);
  useLayoutEffect(() => move(null), [chosen]);
  return { position: pointed ?? (chosen >= 0 ? chosen : null), move };
}

interface Props {
  label: string;
  width: number;
  height: number;
  x: Axis;
  y?: Axis;
  cursor?: Cursor & {
    count: number;
    nearest: (x: number, y: number) => number;
    /** A click or Enter puts what the cursor is on into the address. */
    choose: (position: number) => void;
  };
  children: ComponentChildren;
}

export function Chart({ label, width, height, x, y, cursor, children }: Props) {
  const [[left, right], [bottom]] = [across(width), upwards(height)];
  const inRange = (position: number) => Math.max(0, Math.min((cursor?.count ?? 0) - 1, position));
  const under = (event: MouseEvent) => {
    const frame = (event.currentTarget as Element).getBoundingClientRect();
    return inRange(cursor?.nearest(event.clientX - frame.left, event.clientY - frame.top) ?? 0);
  };
  const press = (event: KeyboardEvent) => {
    const from = cursor?.position ?? -1;
    if (event.key === "Enter" && from >= 0) cursor?.choose(from);
    const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: Infinity }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    cursor?.move(inRange(to));
  };
  return width ? (
    <svg
      class="chart"
      role={cursor ? "application" : "img"}
      aria-label={label}
      width={width}
      height={height}
      tabindex={cursor && 0}
      onPointerMove={(event) => cursor?.move(under(event))}
      onPointerLeave={() => cursor?.move(null)}
      onClick={(event) => cursor?.choose(under(event))}
      onKeyDown={press}
    >
      {y?.ticks.map(([value, text]) => (
        <g key={value} transform={`translate(0 ${y.scale(value)})`}>
          <line class="grid" x1={left} x2={right} />
          <text x={left - 6} dy="0.32em" text-anchor="end">
            {text}
          </text>
        </g>
      ))}
      {x.ticks.map(([value, text]) => (
        <g key={value} transform={`translate(${x.scale(value)} ${bottom})`}>
          <line class="axis" y2={4} />
          <text y={17} text-anchor="middle">
            {text}
          </text>
        </g>
      ))}
      {children}
      <line class="axis" x1={left} x2={right} y1={bottom} y2={bottom} />
      <text class="axis-title" x={(left + right) / 2} y={height - 5} text-anchor="middle">
        {x.title}
      </text>
      <text class="axis-title" x={0} y={12}>
        {y?.title}
      </text>
    </svg>
  ) : null;
}

/** Says in words what the cursor is on. */
export function Readout({ hint, children }: { hint: string; children: ComponentChildren }) {
  return (
    <div class="readout" role="status">
      {children || <span class="quiet">{hint}</span>}
    </div>
  );
}
