// Which of a table's rows are shown, and in what order.
import type { Cell, Table } from "../content";

export interface Order {
  column: number;
  isDescending: boolean;
}

export interface Item {
  position: number;
  cells: Cell[];
  depth: number;
  children: Item[];
}

/** A flat table becomes a list of roots without children. */
export function asTree(table: Table): Item[] {
  const levels: Item[][] = [[]];
  table.rows.forEach((cells, position) => {
    const item = { position, cells, depth: table.depths?.[position] ?? 0, children: [] };
    levels[item.depth]?.push(item);
    levels[item.depth + 1] = item.children;
  });
  return levels[0] ?? [];
}

/** Keeps the items that pass with all that they hold, and their containers. */
export function matching(items: Item[], passes: (item: Item) => boolean): Item[] {
  return items.flatMap((item) => {
    if (passes(item)) return item;
    const children = matching(item.children, passes);
    return children.length ? { ...item, children } : [];
  });
}

export function inOrder(items: Item[], order: Order | null, isOpen: (item: Item) => boolean): Item[] {
  const sorted = order ? items.toSorted((one, other) => compare(one, other, order)) : items;
  return sorted.flatMap((item) => [item, ...(isOpen(item) ? inOrder(item.children, order, isOpen) : [])]);
}

const byName = new Intl.Collator("en", { numeric: true });

/** Unknown comes last in either direction. */
function compare(one: Item, other: Item, order: Order): number {
  const [first, second] = [one.cells[order.column] ?? null, other.cells[order.column] ?? null];
  if (first === null || second === null) return Number(first === null) - Number(second === null);
  const ascending = typeof first === "string" ? byName.compare(first, String(second)) : Number(first) - Number(second);
  return order.isDescending ? -ascending : ascending;
}
