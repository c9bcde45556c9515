// A thing is whatever can be selected, or can narrow a view. An address names it as `kind:name`, in `select` or `in`.
import { parameter } from "../address";
import { type Cell, content, type Table } from "../content";

const KINDS = ["line", "module", "class", "operator", "kernel", "step", "rank", "event"] as const;
export type Kind = (typeof KINDS)[number];

export interface Thing {
  kind: Kind;
  name: string;
}

export const isKind = (unit: string): unit is Kind => KINDS.includes(unit as Kind);
export const idOf = ({ kind, name }: Thing) => `${kind}:${name}`;

function thingIn(key: string): Thing | null {
  const [, kind = "", name = ""] = parameter(key).match(/^(\w+):(.+)$/s) ?? [];
  return content.connections && isKind(kind) ? { kind, name } : null;
}

export const selection = () => thingIn("select");
export const filter = () => thingIn("in");

const { classes = [], texts = [] } = content.connections ?? {};
const classOf = new Map(classes.map(([module, name]) => [texts[module], texts[name]]));

/** A module's containers, outermost first, and then itself. */
export function enclosing(module: string): string[] {
  return module.split(".").map((_, depth, names) => names.slice(0, depth + 1).join("."));
}

export const outermostOf = (kind: string, module: string) => enclosing(module).find((it) => classOf.get(it) === kind);

/** A thing holds itself. A module also holds those inside it, and a class all that its modules hold. */
export function holds(thing: Thing, kind: string, name: string): boolean {
  if (kind === "module" && thing.kind === "class") return outermostOf(thing.name, name) !== undefined;
  return kind === thing.kind && (name === thing.name || (kind === "module" && name.startsWith(`${thing.name}.`)));
}

export const namesIn = (cell: Cell | undefined): string[] => [cell ?? []].flat().map(String).filter(Boolean);

export function belongs(table: Table, cells: Cell[], thing: Thing): boolean {
  return table.columns.some(({ unit }, at) => isKind(unit) && namesIn(cells[at]).some((it) => holds(thing, unit, it)));
}

/** A row is about the first thing that it names. */
export function subjectOf(table: Table, cells: Cell[]): Thing | null {
  const named = table.columns.flatMap(({ unit }, at) =>
    isKind(unit) ? namesIn(cells[at]).map((name) => ({ kind: unit, name })) : [],
  );
  return named[0] ?? null;
}
