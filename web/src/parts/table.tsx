import { type ComponentChildren, Fragment } from "preact";
import { useMemo, useState } from "preact/hooks";
import type { Cell, Column, NumberUnit, Table } from "../content";
import { count, FORMATS } from "../units";
import { Reduction, Search, Swatch } from "./controls";
import { asTree, type Item, inOrder, matching, type Order } from "./table-rows";
import { categoryColour, phaseColour } from "./theme";

const SEARCHABLE_ROWS = 8;
const OPEN_ROWS = 30;

interface Props {
  table: Table;
  label: string;
  firstRows?: number;
  /** If this is given, only the rows of this source line are shown. */
  at?: string | undefined;
  /** These controls stand beside the search. */
  children?: ComponentChildren;
}

const isNumeric = (column: Column) => column.unit in FORMATS;

export function DataTable({ table, label, firstRows = 50, at, children }: Props) {
  const [text, setText] = useState("");
  const [order, setOrder] = useState<Order | null>(null);
  const [limit, setLimit] = useState(firstRows);
  const [toggled, setToggled] = useState(new Set<number>());
  const tree = useMemo(() => asTree(table), [table]);
  const largest = useMemo(() => largestBar(table), [table]);
  const openDepth = table.depths?.toSorted((one, other) => one - other)[OPEN_ROWS] ?? Infinity;

  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const place = table.columns.findIndex((column) => column.unit === "place");
  const passes = ({ cells }: Item) => {
    const texts = cells
      .filter((cell, position) => typeof cell === "string" || table.columns[position]?.key === "step")
      .join("\n")
      .toLowerCase();
    return (!at || place < 0 || cells[place] === at) && words.every((word) => texts.includes(word));
  };
  const isOpen = (item: Item) =>
    toggled.has(item.position) !== (!!table.depths && (item.depth < Math.max(openDepth - 1, 1) || words.length > 0));
  const toggle = (item: Item) => {
    const next = new Set(toggled);
    if (!next.delete(item.position)) next.add(item.position);
    setToggled(next);
  };
  const search = (next: string) => {
    setText(next);
    setToggled(new Set());
  };
  const sortBy = (column: Column, position: number) =>
    setOrder({ column: position, isDescending: order?.column === position ? !order.isDescending : isNumeric(column) });

  const items = inOrder(matching(tree, passes), order, isOpen);
  const columns = [...table.columns.entries()].filter(
    ([, column]) => column.unit !== "detail" && column.unit !== "hidden",
  );
  const details = [...table.columns.entries()].filter(([, column]) => column.unit === "detail");
  const names = columns.filter(([, column]) => ["code", "place", "module"].includes(column.unit)).length;
  return (
    <section aria-label={label}>
      <div class="controls">
        {children}
        {table.rows.length > SEARCHABLE_ROWS && <Search text={text} set={search} />}
      </div>
      <div class="card scrolls">
        <table style={{ "--figures": columns.length - names, "--names": names || 1 }}>
          <thead>
            <tr>
              {columns.map(([position, column]) => (
                <th
                  key={column.key}
                  data-column={column.key}
                  class={isNumeric(column) ? "number" : ""}
                  aria-sort={order?.column !== position ? undefined : order.isDescending ? "descending" : "ascending"}
                >
                  <button type="button" title={column.help} onClick={() => sortBy(column, position)}>
                    {column.title}
                  </button>
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {items.slice(0, limit).map((item) => (
              <Fragment key={item.position}>
                <tr>
                  {columns.map(([position, column]) => (
                    <td key={column.key} data-column={column.key} class={isNumeric(column) ? "number" : column.unit}>
                      {position === 0 && (table.depths || details.length > 0) && (
                        <button
                          type="button"
                          class="opener"
                          style={{ marginLeft: `${item.depth}em` }}
                          disabled={!item.children.length && !details.length}
                          aria-label={`Open ${item.cells[0]}`}
                          aria-expanded={isOpen(item)}
                          onClick={() => toggle(item)}
                        />
                      )}
                      <Value cell={item.cells[position] ?? null} column={column} largest={largest} />
                    </td>
                  ))}
                </tr>
                {details.length > 0 && isOpen(item) && (
                  <tr class="details">
                    <td colSpan={columns.length}>
                      {details.map(
                        ([position, column]) =>
                          item.cells[position] && (
                            <p key={column.key}>
                              {column.title}: <code>{item.cells[position]}</code>
                            </p>
                          ),
                      )}
                    </td>
                  </tr>
                )}
              </Fragment>
            ))}
          </tbody>
        </table>
        {!items.length && <p class="quiet empty">No row matches.</p>}
      </div>
      {items.length > limit && (
        <button type="button" class="more" onClick={() => setLimit(Infinity)}>
          Show all {count(items.length)} rows
        </button>
      )}
      {table.total > table.rows.length && (
        <Reduction file="tables">
          This page holds the largest {count(table.rows.length)} of {count(table.total)} rows.
        </Reduction>
      )}
    </section>
  );
}

/** All of a table's bars have one scale, so that they can be compared across columns. */
function largestBar(table: Table): number {
  const sizes = table.rows.flatMap((cells) => cells.filter((_, position) => table.columns[position]?.has_bar));
  return Math.max(1, ...sizes.map((cell) => Math.abs(Number(cell))));
}

function Value({ cell, column, largest }: { cell: Cell; column: Column; largest: number }) {
  if (cell === null || cell === "") return isNumeric(column) ? <span class="quiet">–</span> : null;
  if (typeof cell === "boolean") return <>{cell ? "yes" : "no"}</>;
  if (typeof cell === "number") {
    const direction = column.unit.startsWith("+") ? (cell > 0 ? "worse" : "better") : "";
    const tint = column.key.match(/^(forward|backward)_/)?.[1];
    const width = `${(100 * Math.abs(cell)) / largest}%`;
    return (
      <>
        {FORMATS[column.unit as NumberUnit](cell)}
        {column.has_bar && (
          <span class="meter">
            <i class={direction} style={{ width, background: tint && phaseColour(tint) }} />
          </span>
        )}
      </>
    );
  }
  if (column.unit === "phase") return <Swatch colour={phaseColour(cell)}>{cell}</Swatch>;
  if (column.unit === "category") return <Swatch colour={categoryColour(cell)}>{cell}</Swatch>;
  return (
    <span class="clipped" title={cell}>
      <bdi>{cell}</bdi>
    </span>
  );
}
