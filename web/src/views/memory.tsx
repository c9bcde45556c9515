import { area, curveStepAfter, line } from "d3-shape";
import { change, parameter } from "../address";
import type { Tables } from "../content";
import { across, Chart, linearAxis, MARGIN, Readout, upwards, useCursor, useWidth } from "../parts/chart";
import { Lead, Notes, PhaseLegend, Swatch } from "../parts/controls";
import { categoryColour, phaseColour } from "../parts/theme";
import { duration, percent, size, sizeUnit, sum, timeUnit } from "../units";
import { TablesBelow } from "./tables";

interface History {
  title: string;
  ns: number[];
  phase: (string | null)[];
  categories: { name: string; bytes: number[]; at_peak: number }[];
  reserved: number[] | null;
  peak_ns: number;
  peak_bytes: number;
}

interface Readings {
  name: string;
  ns: number[];
  bytes: number[];
}

interface Memory extends Tables {
  trouble: string[];
  history: History | null;
  over_the_run: Readings[];
}

const HISTORY_HEIGHT = 340;
const READINGS_HEIGHT = 220;
const REACH = 4;
const DASHES = ["none", "6 3", "2 3"];

export function MemoryView({ view }: { view: Memory }) {
  const { history } = view;
  return (
    <>
      <Notes notes={view.trouble} isTrouble />
      <Lead text={view.lead} />
      <Notes notes={view.notes} />
      {history && (
        <div class="card">
          <div class="legend">
            <b>{history.title}</b>
            {history.categories.map(({ name, at_peak }) => (
              <Swatch key={name} colour={categoryColour(name)}>
                {name} {at_peak > 0 && size(at_peak)}{" "}
                <span class="quiet">{at_peak > 0 ? percent(at_peak / history.peak_bytes) : "none"}</span>
              </Swatch>
            ))}
            {history.reserved && <span>─ reserved by the allocator</span>}
          </div>
          {!!history.ns.at(-1) && <HistoryChart history={history} />}
        </div>
      )}
      <TablesBelow tables={view.tables} firstRows={15} />
      {view.over_the_run.length > 0 && <ReadingsChart series={view.over_the_run} />}
    </>
  );
}

function HistoryChart({ history }: { history: History }) {
  const [element, width] = useWidth();
  const { ns, categories, reserved } = history;
  const { position, move } = useCursor(parameter("moment") in ns ? Number(parameter("moment")) : -1);
  const choose = (at: number) => change({ moment: String(at) });
  const [end, top] = [ns.at(-1) ?? 1, 1.12 * Math.max(history.peak_bytes, ...(reserved ?? []))];
  const x = linearAxis("Time", timeUnit(end), [0, end], across(width));
  const y = linearAxis("Tensors alive", sizeUnit(top), [0, top], upwards(HISTORY_HEIGHT));
  const left = (at: number) => x.scale(ns[at] ?? end);
  const level = (layers: number, at: number) => sum(categories.slice(0, layers).map(({ bytes }) => bytes[at] ?? 0));
  const layer = (below: number) =>
    area<number>(
      (_, at) => left(at),
      (_, at) => y.scale(level(below, at)),
      (_, at) => y.scale(level(below + 1, at)),
    ).curve(curveStepAfter)(ns);
  const outline = line<number>((_, at) => left(at), y.scale).curve(curveStepAfter);
  const changes = [...ns.keys()].filter((at) => history.phase[at] !== history.phase[at - 1]);
  // A peak is often narrower than a pixel, so the pointer reads the highest level near it.
  const nearest = (pointer: number) =>
    [...ns.keys()]
      .filter((at) => left(at) <= pointer + REACH && left(at + 1) >= pointer - REACH)
      .sort((one, other) => level(categories.length, other) - level(categories.length, one))[0] ??
    (pointer < left(0) ? 0 : Infinity);
  const [peak, isLate] = [x.scale(history.peak_ns), history.peak_ns > end / 2];
  return (
    <div ref={element}>
      <Chart
        label="Memory over time"
        width={width}
        height={HISTORY_HEIGHT}
        x={x}
        y={y}
        cursor={{ count: ns.length, position, move, nearest, choose }}
      >
        {categories.map(({ name }, below) => (
          <path key={name} class="layer" fill={categoryColour(name)} d={layer(below) ?? ""} />
        ))}
        {reserved && <path class="roof" d={outline(reserved) ?? ""} />}
        {changes.map(
          (at, change) =>
            history.phase[at] && (
              <path
                key={at}
                stroke={phaseColour(history.phase[at])}
                stroke-width={7}
                d={`M${left(at)} ${MARGIN.top - 6}H${left(changes[change + 1] ?? ns.length)}`}
              />
            ),
        )}
        <path class="guide" d={`M${peak} ${y.scale(0)}V${y.scale(top)}`} />
        <text class="label" x={peak + (isLate ? -5 : 5)} y={y.scale(top) + 15} text-anchor={isLate ? "end" : "start"}>
          peak {size(history.peak_bytes)}
        </text>
        {position !== null && <path class="cursor" d={`M${left(position)} ${y.scale(0)}V${y.scale(top)}`} />}
      </Chart>
      {history.phase.some(Boolean) && <PhaseLegend title="The strip at the top is the phase:" />}
      <Readout hint="Point at a moment, or use the arrow keys. Of many changes, the highest and lowest are kept.">
        {position !== null && (
          <>
            <b>
              {size(level(categories.length, position))} at {duration(ns[position] ?? 0)}
            </b>
            {categories.map(({ name, bytes }) => (
              <Swatch key={name} colour={categoryColour(name)}>
                {name} {size(bytes[position] ?? 0)}
              </Swatch>
            ))}
          </>
        )}
      </Readout>
    </div>
  );
}

function ReadingsChart({ series }: { series: Readings[] }) {
  const [element, width] = useWidth();
  const end = Math.max(1, ...series.flatMap(({ ns }) => ns));
  const top = 1.08 * Math.max(1, ...series.flatMap(({ bytes }) => bytes));
  const x = linearAxis("Time since the start", timeUnit(end), [0, end], across(width));
  const y = linearAxis("In use", sizeUnit(top), [0, top], upwards(READINGS_HEIGHT));
  return (
    <>
      <h2>Over the whole run</h2>
      <div class="card">
        <div class="legend">
          {series.map(({ name, bytes }, at) => (
            <span key={name} class="keyed">
              <svg width={22} height={8} aria-hidden="true">
                <path class="roof" stroke-dasharray={DASHES[at]} d="M0 4H22" />
              </svg>
              {name}: at most {size(Math.max(...bytes))}
            </span>
          ))}
        </div>
        <div ref={element}>
          <Chart label="Memory over the whole run" width={width} height={READINGS_HEIGHT} x={x} y={y}>
            {series.map(({ name, ns, bytes }, at) => (
              <path
                key={name}
                class="roof"
                stroke-dasharray={DASHES[at]}
                d={line<number>((_, point) => x.scale(ns[point] ?? 0), y.scale)(bytes) ?? ""}
              />
            ))}
          </Chart>
        </div>
      </div>
    </>
  );
}
