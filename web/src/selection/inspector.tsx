// The panel that says what the selected thing is, what it holds, what caused it, and where else it can be seen.
import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { change, currentView, hrefWith, titleOf } from "../address";
import { type Cell, content, type Table } from "../content";
import { Value } from "../parts/cell";
import { OtherRank } from "../parts/controls";
import { Quoted } from "../parts/source";
import { EventDetails, eventTitle } from "../timeline/details";
import { count, duration, size, sum } from "../units";
import { StepDetails } from "../views/steps";
import {
  type Connections,
  type Dimension,
  isNarrowedBySums,
  narrowedTable,
  neighbours,
  type Sums,
  sumsBy,
} from "./causes";
import { leadsOf } from "./leads";
import { Link, Wrapping } from "./link";
import { enclosing, filter, idOf, type Kind, outermostOf, type Thing } from "./thing";

const MOST_LISTED = 5;
const HOMES: Record<Kind, string> = {
  line: "python",
  module: "modules",
  class: "modules",
  operator: "operators",
  kernel: "kernels",
  step: "steps",
  rank: "ranks",
  event: "timeline",
};

export const describe = (thing: Thing) =>
  thing.kind === "event" ? eventTitle(thing.name) : `${titleOf(thing.kind)} ${thing.name}`;

export function Inspector({ thing, close }: { thing: Thing; close: () => void }) {
  const panel = useRef<HTMLElement>(null);
  // The page keeps what has the focus, and the timeline, clear of the panel.
  useLayoutEffect(() => {
    const tell = () =>
      document.documentElement.style.setProperty("--inspector", `${panel.current?.offsetHeight ?? 0}px`);
    const observer = new ResizeObserver(() => requestAnimationFrame(tell));
    observer.observe(panel.current as HTMLElement);
    tell();
    return () => {
      observer.disconnect();
      document.documentElement.style.removeProperty("--inspector");
    };
  }, [idOf(thing)]);
  return (
    <aside ref={panel} id="inspector" aria-label="Selection" tabindex={-1}>
      <div key={idOf(thing)} class="inspected">
        <div class="heading">
          <h2>
            <Wrapping text={describe(thing)} />
          </h2>
          <button type="button" onClick={close}>
            Close
          </button>
        </div>
        {thing.kind === "event" ? <EventDetails name={thing.name} /> : <Details thing={thing} />}
      </div>
    </aside>
  );
}

export const deselect = () => change({ select: "" });

function Details({ thing }: { thing: Thing }) {
  const scope = scopeOf(thing);
  const { leads, home, lists } = useMemo(
    () => ({ leads: leadsOf(thing, scope), home: homeRow(thing, scope), lists: relatives(thing, scope) }),
    [idOf(thing), scope && idOf(scope)],
  );
  const { totals, left_out } = content.connections as Connections;
  const narrowedTo = filter();
  const elsewhere = leads.filter(
    ({ view, href }) =>
      view !== currentView() || !(href.includes("select=") || (narrowedTo && idOf(narrowedTo) === idOf(thing))),
  );
  const held = sum(sumsBy("module", [thing, scope]).map((sums) => sums.held_bytes));
  return (
    <>
      {elsewhere.length > 0 && (
        <p class="links">
          <span class="quiet">See it in</span>
          {elsewhere.map((lead) => (
            <a key={lead.view} href={lead.href}>
              {lead.title}
            </a>
          ))}
        </p>
      )}
      {thing.kind === "line" && <Quoted place={thing.name} />}
      {scope && (
        <p>
          These figures are of its part within the {scope.kind} <Link {...scope} />.{" "}
          <a href={hrefWith({ in: "", open: "" })}>Show all of it</a>
        </p>
      )}
      {home && <Figures {...home} />}
      {thing.kind === "step" && <StepDetails step={Number(thing.name)} />}
      {thing.kind === "rank" && (
        <p class="quiet">
          <OtherRank rank={thing.name} />
        </p>
      )}
      <div class="relatives">
        {lists.map((list) => (
          <Relatives key={list.title} {...list} />
        ))}
      </div>
      {lists.length > 0 && (
        <p class="quiet">
          {totals} {held > 0 && `At the peak of memory, it holds ${size(held)}. `}
          {left_out > 0 && `The lists leave out the ${count(left_out)} smallest parts of the capture.`}
        </p>
      )}
      {!leads.length && !home && !lists.length && <p class="quiet">This page holds nothing more about it.</p>}
    </>
  );
}

/** An operator or a kernel that is picked from a narrowed table stands for the calls in that table. */
function scopeOf({ kind }: Thing): Thing | null {
  const [thing, view] = [filter(), currentView()];
  return thing && view === HOMES[kind] && isNarrowedBySums(view, thing) ? thing : null;
}

/** A stalled step has two rows, of which that of the stall comes first. */
function homeRow({ kind, name }: Thing, scope: Thing | null): { table: Table; cells: Cell[] } | undefined {
  const narrowed = scope && narrowedTable(HOMES[kind], scope);
  return (narrowed ? [narrowed] : (content.views[HOMES[kind]]?.tables ?? [])).flatMap((table) => {
    const cells = table.columns[0]?.unit === kind && table.rows.find((row) => String(row[0]) === name);
    return cells ? { table, cells } : [];
  })[0];
}

function Figures({ table, cells }: { table: Table; cells: Cell[] }) {
  return (
    <dl class="figures">
      {table.columns.map(
        (column, at) =>
          at > 0 &&
          String(cells[at] ?? "") !== "" && (
            <div key={column.key} class={column.unit} data-figure={column.key}>
              <dt class="quiet" title={column.help}>
                {column.title}
              </dt>
              <dd>
                <Value cell={cells[at] ?? null} column={column} />
              </dd>
            </div>
          ),
      )}
    </dl>
  );
}

interface List {
  title: string;
  kind: Dimension;
  sums: Sums[];
}

function relatives(thing: Thing, scope: Thing | null): List[] {
  const { kind, name } = thing;
  const list = (title: string, of: Dimension, sums = sumsBy(of, [thing, scope])): List => ({
    title,
    kind: of,
    sums: sums.filter(
      (each) => each.name && (each.self_cpu_ns || each.device_ns) && (of !== kind || each.name !== name),
    ),
  });
  const depth = enclosing(name).length;
  const groups: Partial<Record<Kind, (module: string) => string>> = {
    module: (module) => enclosing(module)[depth] ?? "",
    class: (module) => outermostOf(name, module) ?? "",
  };
  const container = kind === "module" && enclosing(name).at(-2);
  const around = container && sumsBy("module", [{ kind, name: container }], () => container);
  return [
    list("Calls", "operator", kind === "operator" && !scope ? neighbours(name, "callees") : []),
    list(kind === "kernel" ? "Launched by" : "Operators", "operator"),
    list("Kernels", "kernel"),
    list("Called by", "operator", kind === "operator" && !scope ? neighbours(name, "callers") : []),
    list(kind === "module" ? "Holds" : "Modules", "module", sumsBy("module", [thing, scope], groups[kind])),
    list("Lines", "line"),
    list("Inside", "module", around || []),
  ].filter(({ sums }) => sums.length);
}

function Relatives({ title, kind, sums }: List) {
  const onHost = title.startsWith("Call") ? "CPU time" : kind === "operator" ? "own CPU time" : "CPU time in operators";
  const isOnDevice = sums.some((each) => each.device_ns);
  return (
    <section aria-label={title}>
      <h3>
        {title} <span class="quiet">{isOnDevice ? "GPU time" : onHost}</span>
      </h3>
      {sums.slice(0, MOST_LISTED).map((each) => (
        <p key={each.name}>
          <Link kind={kind} name={each.name}>
            {title === "Holds" ? each.name.split(".").at(-1) : undefined}
          </Link>
          <span>{duration(isOnDevice ? each.device_ns : each.self_cpu_ns)}</span>
        </p>
      ))}
      {sums.length > MOST_LISTED && <p class="quiet">and {count(sums.length - MOST_LISTED)} more</p>}
    </section>
  );
}
