// Adds up the time and memory that belong to a thing, by operator, kernel, module or line.
import { type Column, content, type Table } from "../content";
import type { Excerpt } from "../parts/source";
import { holds, type Thing } from "./thing";

export type Dimension = "operator" | "kernel" | "module" | "line";
const AMOUNTS = ["calls", "self_cpu_ns", "flops", "bytes", "launches", "device_ns", "held_bytes"] as const;
type Amount = (typeof AMOUNTS)[number];
export type Sums = Record<Amount, number> & { name: string };

/** This is made by stepscope/output/html/connections.py. Names are positions in `texts`, where 0 is none. */
export interface Connections {
  names: Record<Dimension, number[]>;
  amounts: Record<Amount, number[]>;
  left_out: number;
  nested: [caller: number, callee: number, cpu_ns: number, device_ns: number][];
  classes: [module: number, name: number][];
  texts: string[];
  /** This says which steps the amounts are of. */
  totals: string;
  quoted: { place: string; function: string | null; excerpt: Excerpt | null }[];
}

export const nothing = (name: string) => ({ name, ...Object.fromEntries(AMOUNTS.map((key) => [key, 0])) }) as Sums;

const bySize = (one: Sums, other: Sums) => other.device_ns - one.device_ns || other.self_cpu_ns - one.self_cpu_ns;

/** Tells which rows belong to a thing. */
function rowsOf(thing: Thing): (row: number) => boolean {
  const { names, texts } = content.connections as Connections;
  const kind = thing.kind === "class" ? "module" : thing.kind;
  const codes = names[kind as Dimension] ?? [];
  const held = new Set([...new Set(codes)].filter((code) => holds(thing, kind, texts[code] ?? "")));
  return (row) => held.has(codes[row] ?? -1);
}

/** Adds up what belongs to all of the things, the largest first. `group` gives the name to count another under. */
export function sumsBy(dimension: Dimension, things: (Thing | null)[], group = (name: string) => name): Sums[] {
  const { names, amounts, texts } = content.connections as Connections;
  const tests = things.flatMap((thing) => (thing ? rowsOf(thing) : []));
  const sums = new Map<string, Sums>();
  names[dimension].forEach((code, row) => {
    if (!tests.every((belongs) => belongs(row))) return;
    const name = group(texts[code] ?? "");
    const total = sums.get(name) ?? nothing(name);
    for (const key of AMOUNTS) total[key] += amounts[key][row] ?? 0;
    sums.set(name, total);
  });
  return [...sums.values()].sort(bySize);
}

/** The operators that an operator calls, or those that call it, with the whole time of those calls. */
export function neighbours(operator: string, direction: "callees" | "callers"): Sums[] {
  const { nested, texts } = content.connections as Connections;
  return nested
    .map(([caller, callee, ...times]) =>
      direction === "callees" ? [caller, callee, ...times] : [callee, caller, ...times],
    )
    .filter(([own = 0]) => texts[own] === operator)
    .map(([, other = 0, self_cpu_ns = 0, device_ns = 0]) => ({
      ...nothing(texts[other] ?? ""),
      self_cpu_ns,
      device_ns,
    }))
    .sort(bySize);
}

type Figure = [key: string, amount: Amount];
const NARROWED: Record<string, { by: Dimension; within: string[]; figures: Figure[] }> = {
  operators: {
    by: "operator",
    within: ["module", "class", "line"],
    figures: [
      ["calls", "calls"],
      ["self_device_ns", "device_ns"],
      ["self_cpu_ns", "self_cpu_ns"],
      ["flops", "flops"],
      ["bytes", "bytes"],
    ],
  },
  kernels: {
    by: "kernel",
    within: ["module", "class", "line", "operator"],
    figures: [
      ["duration_ns", "device_ns"],
      ["calls", "launches"],
    ],
  },
};

export const isNarrowedBySums = (view: string, thing: Thing) => !!NARROWED[view]?.within.includes(thing.kind);

/** Where a view's rows add up calls from everywhere, leaving rows out would not do. It gets new sums instead. */
export function narrowedTable(view: string, thing: Thing): Table | null {
  const [narrowing, [whole]] = [NARROWED[view], content.views[view]?.tables ?? []];
  if (!narrowing || !isNarrowedBySums(view, thing) || !whole) return null;
  const figures = narrowing.figures.flatMap(([key, amount]) =>
    whole.columns.filter((column) => column.key === key).map((column) => ({ column, amount })),
  );
  const rows = sumsBy(narrowing.by, [thing])
    .filter((sums) => sums.name && (sums.calls || sums.launches))
    // A fused kernel's calls are shared among the modules that it serves, and a part of a call is still one.
    .map((sums) => ({ ...sums, calls: Math.ceil(sums.calls - 1e-6), launches: Math.ceil(sums.launches - 1e-6) }))
    .map((sums) => [
      sums.name,
      ...figures.map(({ column, amount }) => sums[amount] || (column.unit === "ns" ? 0 : null)),
    ]);
  const columns = [whole.columns[0] as Column, ...figures.map(({ column }) => column)];
  return { title: whole.title, columns, rows, total: rows.length };
}
