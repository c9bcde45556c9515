import { scaleLog } from "d3-scale";
import { change, parameter } from "../address";
import type { Tables } from "../content";
import { type Axis, across, Chart, Readout, upwards, useCursor, useWidth } from "../parts/chart";
import { Lead, Notes, PhaseLegend } from "../parts/controls";
import { phaseColour } from "../parts/theme";
import { Link } from "../selection/link";
import { filter, holds } from "../selection/thing";
import { amount, duration, percent } from "../units";
import { TablesBelow } from "./tables";

interface Point {
  name: string;
  shapes: string;
  place: string | null;
  phase: string | null;
  precision: string | null;
  duration_ns: number;
  intensity: number;
  flops_per_second: number;
  of_roof: number | null;
}

interface Roofline extends Tables {
  points: Point[];
  bandwidth: number | null;
  roofs: { precision: string; flops: number }[];
}

const HEIGHT = 440;

/** The axis runs from the power of ten below the values to the one above them. */
function logAxis(title: string, values: number[], range: [number, number]): Axis {
  const low = Math.floor(Math.log10(Math.min(...values) / 1.2));
  const high = Math.ceil(Math.log10(Math.max(...values) * 1.2));
  const powers = Array.from({ length: high - low + 1 }, (_, above) => Number(`1e${low + above}`));
  const label = (value: number) => (value < 1 ? String(value) : amount(value).replace(/\.0+/, ""));
  return { title, scale: scaleLog([10 ** low, 10 ** high], range), ticks: powers.map((each) => [each, label(each)]) };
}

export function RooflineView({ view }: { view: Roofline }) {
  const within = filter();
  const isFaded = ({ name, place }: Point) =>
    within && !holds(within, "operator", name) && !holds(within, "line", place ?? "");
  const [element, width] = useWidth();
  const { points, roofs, bandwidth } = view;
  const { position, move } = useCursor(parameter("dot") in points ? Number(parameter("dot")) : -1);
  const choose = (at: number) => change({ dot: String(at) });
  const ridges = bandwidth ? roofs.map((roof) => roof.flops / bandwidth) : [];
  const x = logAxis("FLOPs per byte moved", [...points.map((point) => point.intensity), ...ridges], across(width));
  const rates = [...points.map((point) => point.flops_per_second), ...roofs.map((roof) => roof.flops)];
  const y = logAxis("FLOP/s reached", rates, upwards(HEIGHT));
  const centre = (point: Point) => ({ cx: x.scale(point.intensity), cy: y.scale(point.flops_per_second) });
  const longest = points[0]?.duration_ns ?? 1;
  const radius = (point: Point) => Math.max(2.5, Math.min(18, width / 35) * Math.sqrt(point.duration_ns / longest));
  const nearest = (left: number, top: number) => {
    const distances = points.map(centre).map(({ cx, cy }) => Math.hypot(cx - left, cy - top));
    return distances.indexOf(Math.min(...distances));
  };
  const pointed = points[position ?? -1];
  return (
    <>
      <Lead text={view.lead} />
      <Notes notes={view.notes} />
      <div class="card">
        <PhaseLegend />
        <div ref={element}>
          <Chart
            label="Roofline"
            width={width}
            height={HEIGHT}
            x={x}
            y={y}
            cursor={{ count: points.length, position, move, nearest, choose }}
          >
            {points.map((point) => (
              <circle
                key={point}
                class={isFaded(point) ? "dot faded" : "dot"}
                {...centre(point)}
                r={radius(point)}
                fill={phaseColour(point.phase)}
              />
            ))}
            <Roofs view={view} x={x} y={y} />
            {pointed && <circle class="cursor" {...centre(pointed)} r={radius(pointed) + 3} />}
          </Chart>
        </div>
        <Readout hint="Point at a dot, or use the arrow keys to go from the longest to the shortest. A click or Enter keeps it.">
          {pointed && (
            <>
              <Link kind="operator" name={pointed.name} />
              <code>{pointed.shapes}</code>
              {pointed.place && <Link kind="line" name={pointed.place} />}
              <span>
                {pointed.precision}, {duration(pointed.duration_ns)} at {amount(pointed.flops_per_second, "FLOP/s")}
                {pointed.of_roof !== null && `, ${percent(pointed.of_roof)} of the roof`}
              </span>
            </>
          )}
        </Readout>
      </div>
      <TablesBelow tables={view.tables} firstRows={15} />
    </>
  );
}

function Roofs({ view: { roofs, bandwidth }, x, y }: { view: Roofline; x: Axis; y: Axis }) {
  const [[least = 1, most = 1], [floor = 1]] = [x.scale.domain(), y.scale.domain()];
  const at = (intensity: number, rate: number): [number, number] => [x.scale(intensity), y.scale(rate)];
  const highest = Math.max(...roofs.map((roof) => roof.flops));
  const rates = [...new Set(roofs.map((roof) => roof.flops))];
  const slope = () => {
    if (!bandwidth || !roofs.length) return null;
    const from = Math.max(least, floor / bandwidth);
    const [[x1, y1], [x2, y2]] = [at(from, from * bandwidth), at(highest / bandwidth, highest)];
    const degrees = (Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI;
    return (
      <>
        <path class="roof" d={`M${x1} ${y1}L${x2} ${y2}`} />
        <text class="label" transform={`translate(${x1} ${y1}) rotate(${degrees})`} x={14} y={-7}>
          memory, {amount(bandwidth, "B/s")}
        </text>
      </>
    );
  };
  return (
    <>
      {slope()}
      {rates.map((rate) => (
        <g key={rate}>
          <path class="roof" d={`M${at(bandwidth ? rate / bandwidth : least, rate)}H${x.scale(most)}`} />
          <text class="label" x={x.scale(most)} y={y.scale(rate) - 5} text-anchor="end">
            {roofs.flatMap((roof) => (roof.flops === rate ? roof.precision : [])).join(", ")}, {amount(rate, "FLOP/s")}
          </text>
        </g>
      ))}
    </>
  );
}
