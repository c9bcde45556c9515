// Finds things on the timelines, and makes the addresses that show them there.
import { href, type Parameters, parameter } from "../address";
import { viewData } from "../content";
import { holds, idOf, type Thing } from "../selection/thing";
import type { Look, Timeline, TimelineStep } from "./data";
import { Layout } from "./layout";

export type Range = [from: number, to: number];

export const timeline = viewData<Timeline>("timeline") ?? { steps: [], texts: [], longest_gaps: [], notes: [] };

const layouts = new Map<TimelineStep, Layout>();

export function layoutOf(key: string): Layout | undefined {
  const step = timeline.steps.find((each) => each.key === key);
  if (step && !layouts.has(step)) layouts.set(step, new Layout(step));
  return step && layouts.get(step);
}

/** An event is named by its step and its position there. */
export const eventAt = ({ step }: Layout, slice: number): Thing => ({ kind: "event", name: `${step.key}/${slice}` });

export function eventNamed(name: string): [Layout, number] | null {
  const [key = "", slice] = name.split("/");
  const layout = layoutOf(key);
  return layout?.step.length[Number(slice)] === undefined ? null : [layout, Number(slice)];
}

/** What a slice is, or belongs to. */
export function thingsOf([, , , line, module, operator, kernel]: Look): Thing[] {
  const codes = { kernel, operator, module, line };
  return Object.entries(codes).flatMap(([kind, code]) => (code ? ({ kind, name: timeline.texts[code] } as Thing) : []));
}

export const isWithin = (thing: Thing, look: Look) => thingsOf(look).some(({ kind, name }) => holds(thing, kind, name));

export function zoomOf({ step }: Layout): Range {
  const [from = 0, to = 0] = parameter("zoom").split("-").map(Number);
  return from < to ? [from, to] : [0, step.span_ns];
}

export function zoomText({ step }: Layout, [from, to]: Range): string {
  return from < 1 && to > step.span_ns - 1 ? "" : `${Math.max(Math.round(from), 0)}-${Math.round(to)}`;
}

/** Selects a slice, and moves the view just enough to show it. */
export function revealing(layout: Layout, slice: number): Parameters {
  const [[from, to], start] = [zoomOf(layout), layout.start(slice)];
  const left = Math.max(start - (to - from) / 2, 0);
  const isInView = layout.end(slice) >= from && start <= to;
  const moved: Parameters = isInView ? {} : { zoom: zoomText(layout, [left, left + to - from]) };
  return { select: idOf(eventAt(layout, slice)), ...moved };
}

/** Shows a slice with as much again on either side. */
export function closeUp(layout: Layout, slice: number): Parameters {
  const [start, end] = [layout.start(slice), layout.end(slice)];
  const zoom = zoomText(layout, [2 * start - end - 1, Math.min(2 * end - start + 1, layout.step.span_ns)]);
  return { step: layout.step.key, zoom, select: idOf(eventAt(layout, slice)) };
}

/** Leads to a thing's longest event in the first step that has one. An operator's is a call, rather than its kernel. */
export function timelineHref(thing: Thing, scope: Thing | null): string | null {
  if (thing.kind === "step") return layoutOf(thing.name) ? href("timeline", { step: thing.name }) : null;
  for (const step of timeline.steps) {
    const weights = step.looks.map(
      (look) =>
        Number(isWithin(thing, look) && (!scope || isWithin(scope, look))) *
        (thing.kind === "operator" && look[6] ? 1e-9 : 1),
    );
    const layout = weights.some(Boolean) && layoutOf(step.key);
    if (!layout) continue;
    const sizes = step.look.map((look, slice) => (weights[look] ?? 0) * (1 + (step.length[slice] ?? 0)));
    const longest = sizes.indexOf(sizes.reduce((one, other) => Math.max(one, other)));
    return href("timeline", { in: idOf(thing), ...closeUp(layout, layout.original(longest)) });
  }
  return null;
}
