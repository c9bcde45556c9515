// Where a thing can be seen. A view is offered only if it holds the thing, so that no link lands on an empty page.
import { href, titleOf, viewNames } from "../address";
import { content, type Table, viewData } from "../content";
import { timelineHref } from "../timeline/finding";
import type { Overview } from "../views/overview";
import type { Python } from "../views/python";
import { narrowedTable } from "./causes";
import { belongs, idOf, type Thing } from "./thing";

export interface Lead {
  view: string;
  title: string;
  href: string;
}

/** The tables that a view shows when it is narrowed to a thing. */
export function tablesWithin(view: string, thing: Thing): Table[] {
  const narrowed = narrowedTable(view, thing);
  if (narrowed) return narrowed.rows.length ? [narrowed] : [];
  return (content.views[view]?.tables ?? []).filter((table) => table.rows.some((row) => belongs(table, row, thing)));
}

/** On the timeline, the link leads to an event that is also within `scope`. */
export function leadsOf(thing: Thing, scope: Thing | null = null): Lead[] {
  return ["timeline", ...viewNames.filter((view) => view !== "timeline")].flatMap((view) => {
    const target = view === "timeline" ? timelineHref(thing, scope) : hrefIn(view, thing);
    return target ? { view, title: view === "overview" ? "Findings" : titleOf(view), href: target } : [];
  });
}

export function hrefIn(view: string, thing: Thing): string | null {
  const line = thing.kind === "line" && thing.name;
  const narrowed = { in: idOf(thing) };
  if (view === "overview") {
    return viewData<Overview>(view)?.findings.some(({ place }) => place === line) ? href(view, narrowed) : null;
  }
  for (const graph of (view === "python" && line && viewData<Python>(view)?.graphs) || []) {
    const isOwn = graph.own?.place.includes(line as string);
    if (isOwn || graph.all.place.includes(line as string)) {
      return href(view, { ...narrowed, graph: graph.title, libraries: isOwn ? "" : "1" });
    }
  }
  if (!tablesWithin(view, thing).length) return null;
  // A step or a rank means most beside the others.
  return href(view, thing.kind === "step" || thing.kind === "rank" ? { select: idOf(thing) } : narrowed);
}
