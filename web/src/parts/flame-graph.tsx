import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { change, parameter } from "../address";
import { Link } from "../selection/link";
import { duration, percent } from "../units";
import { Readout, useWidth } from "./chart";
import { phaseColour } from "./theme";

/** Boxes come after their parents, and box 0 is the root. */
export interface Flame {
  parent: number[];
  name: string[];
  place: (string | null)[];
  is_users: number[];
  ns: number[];
  left_out_below_ns: number | null;
}

const ROW = 22;
const NARROWEST = 1.5;

interface Box {
  id: number;
  name: string;
  place: string | null;
  isUsers: boolean;
  ns: number;
  start: number;
  depth: number;
  phase: string | undefined;
  parent: Box | undefined;
  children: Box[];
}

function layOut(flame: Flame): Box[] {
  const boxes: Box[] = [];
  flame.name.forEach((name, id) => {
    const parent = boxes[flame.parent[id] ?? -1];
    const before = parent?.children.at(-1);
    const box = {
      id,
      name,
      parent,
      place: flame.place[id] ?? null,
      isUsers: !!flame.is_users[id],
      ns: flame.ns[id] ?? 0,
      start: before ? before.start + before.ns : (parent?.start ?? 0),
      depth: parent ? parent.depth + 1 : 0,
      phase: parent?.depth === 0 ? name : parent?.phase,
      children: [],
    };
    parent?.children.push(box);
    boxes.push(box);
  });
  return boxes;
}

const ancestors = (box: Box): Box[] => (box.parent ? [...ancestors(box.parent), box.parent] : []);

interface Props {
  flame: Flame;
  unit: string;
  text: string;
  at: string | undefined;
}

export function FlameGraph({ flame, unit, text, at }: Props) {
  const [element, width] = useWidth();
  const boxes = useMemo(() => layOut(flame), [flame]);
  const root = boxes[0] as Box;
  const zoomed = boxes[Number(parameter("zoom"))] ?? root;
  const setZoomed = (box: Box) => change({ zoom: box.id ? String(box.id) : "" });
  const [pointed, setCurrent] = useState<Box>();
  const current = pointed ?? (zoomed === root ? boxes.find((box) => at && box.place === at) : zoomed);
  const movedByKey = useRef(false);
  useLayoutEffect(() => {
    if (movedByKey.current) element.current?.querySelector<HTMLElement>("[tabindex='0']")?.focus();
    movedByKey.current = false;
  });

  const pixels = width / (zoomed.ns || 1);
  const isWide = (box: Box) => box.ns * pixels >= NARROWEST;
  const within = (box: Box): Box[] => [box, ...box.children.filter(isWide).flatMap(within)];
  const shown = [...ancestors(zoomed), ...within(zoomed)];
  const focused = current && shown.includes(current) ? current : zoomed;
  const wanted = text.trim().toLowerCase();
  const matches = (box: Box) =>
    wanted ? `${box.name} ${box.place ?? ""}`.toLowerCase().includes(wanted) : !at || box.place === at;
  const press = (event: KeyboardEvent, box: Box) => {
    const row = shown.filter((each) => each.depth === box.depth);
    const moves: Record<string, Box | undefined> = {
      ArrowUp: box.parent,
      ArrowDown: shown.find((each) => each.parent === box),
      ArrowLeft: row[row.indexOf(box) - 1],
      ArrowRight: row[row.indexOf(box) + 1],
    };
    if (event.key === "Escape" && !parameter("select")) setZoomed(root);
    if (!(event.key in moves)) return;
    event.preventDefault();
    movedByKey.current = true;
    setCurrent(moves[event.key] ?? box);
  };
  return (
    <div class="card">
      <Readout
        hint={`Times are ${unit}. Click a box to zoom, and the top one to zoom out. Your own code has the stronger colour.`}
      >
        {current && (
          <>
            <b>{current.name}</b>
            {current.place && <Link kind="line" name={current.place} />}
            <span>
              {duration(current.ns)} {unit}, {percent(current.ns / (root.ns || 1))}
            </span>
          </>
        )}
      </Readout>
      <div
        ref={element}
        class="flame"
        onPointerLeave={() => setCurrent(undefined)}
        style={{ height: `${ROW * (1 + Math.max(...shown.map((box) => box.depth)))}px` }}
      >
        {shown.map((box) => (
          <button
            key={box.id}
            type="button"
            title={`${box.name} ${box.place ?? ""}`}
            class={`${box.isUsers || box.depth < 2 ? "own" : "library"} ${matches(box) ? "" : "faded"}`}
            tabindex={box === focused ? 0 : -1}
            style={{
              top: `${box.depth * ROW}px`,
              left: `${Math.max(box.start - zoomed.start, 0) * pixels}px`,
              width: `${Math.min(box.ns * pixels, width)}px`,
              "--colour": phaseColour(box.phase),
            }}
            onClick={() => setZoomed(box)}
            onPointerMove={() => setCurrent(box)}
            onFocus={() => setCurrent(box)}
            onKeyDown={(event) => press(event, box)}
          >
            <span>
              {box.name} <small>{box.depth < 2 ? duration(box.ns) : box.place?.split(/[/\\]/).at(-1)}</small>
            </span>
          </button>
        ))}
      </div>
    </div>
  );
}
