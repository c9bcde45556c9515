import { type ComponentChildren, Fragment } from "preact";
import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { change, changeGradually, parameter } from "../address";
import type { Column, Table } from "../content";
import { Link } from "../selection/link";
import { belongs, idOf, isKind, namesIn, subjectOf, type Thing } from "../selection/thing";
import { count } from "../units";
import { isNumeric, Value } from "./cell";
import { Reduction, Search } from "./controls";
import { asTree, type Item, inOrder, matching } from "./table-rows";

const SEARCHABLE_ROWS = 8;
const OPEN_ROWS = 30;

interface Props {
  table: Table;
  /** This sets the table's parameters apart from the others in its view. */
  prefix?: string;
  firstRows?: number;
  /** Only the rows that belong to this are shown. */
  within?: Thing | null;
  /** These controls stand beside the search. */
  children?: ComponentChildren;
}

export function DataTable({ table, prefix = "", firstRows = 50, within, children }: Props) {
  const own = (name: string) => parameter(prefix + name);
  const [text, sort, toggled] = [own("search"), own("sort"), new Set(own("open").split(".").filter(Boolean))];
  const tree = useMemo(() => asTree(table), [table]);
  const fullBar = useMemo(() => table.full_bar ?? largestBar(table), [table]);
  const scroller = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => scroller.current?.scrollTo({ top: 0 }), [text, sort, table.title]);

  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const passes = ({ cells }: Item) => {
    const texts = cells.filter((cell, at) => typeof cell === "string" || isKind(table.columns[at]?.unit ?? ""));
    const all = texts.flatMap(namesIn).join("\n").toLowerCase();
    return (!within || belongs(table, cells, within)) && words.every((word) => all.includes(word));
  };
  const openDepth =
    words.length || within ? Infinity : (table.depths?.toSorted((a, b) => a - b)[OPEN_ROWS] ?? Infinity);
  const isOpen = (item: Item) =>
    toggled.has(String(item.position)) !== (!!table.depths && item.depth < Math.max(openDepth - 1, 1));
  const toggle = (item: Item) => {
    if (!toggled.delete(String(item.position))) toggled.add(String(item.position));
    change({ [`${prefix}open`]: [...toggled].join(".") });
  };
  const search = (next: string) => changeGradually({ [`${prefix}search`]: next, [`${prefix}open`]: "" });

  // A leading minus sorts from the largest down.
  const isDescending = sort.startsWith("-");
  const sorted = table.columns.findIndex(({ key }) => key === sort.replace(/^-/, ""));
  const sortBy = (column: Column, position: number) =>
    change({ [`${prefix}sort`]: ((position === sorted ? !isDescending : isNumeric(column)) ? "-" : "") + column.key });

  const items = inOrder(matching(tree, passes), sorted < 0 ? null : { column: sorted, isDescending }, isOpen);
  const limit = own("all") ? Infinity : firstRows;
  const columns = [...table.columns.entries()].filter(([, column]) => column.unit !== "detail");
  return (
    <section aria-label={table.title}>
      <div class="controls">
        {children}
        {(table.rows.length > SEARCHABLE_ROWS || text) && <Search of={table.title} text={text} set={search} />}
      </div>
      <div ref={scroller} class="card scrolls">
        <table>
          <thead>
            <tr>
              {columns.map(([position, column]) => (
                <th
                  key={column.key}
                  data-column={column.key}
                  class={isNumeric(column) ? "number" : ""}
                  aria-sort={sorted !== position ? undefined : isDescending ? "descending" : "ascending"}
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
              <Row key={item.position} {...{ table, item, fullBar, toggle }} isOpen={isOpen(item)} />
            ))}
          </tbody>
        </table>
        {!items.length && <p class="quiet empty">No row matches.</p>}
      </div>
      {items.length > limit && (
        <button type="button" class="more" onClick={() => change({ [`${prefix}all`]: "1" })}>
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

interface RowProps {
  table: Table;
  item: Item;
  fullBar: number;
  isOpen: boolean;
  toggle: (item: Item) => void;
}

function Row({ table, item, fullBar, isOpen, toggle }: RowProps) {
  const { cells } = item;
  const subject = subjectOf(table, cells);
  const columns = [...table.columns.entries()].filter(([, column]) => column.unit !== "detail");
  const details = [...table.columns.entries()].filter(([, column]) => column.unit === "detail");
  const valueAt = (position: number, column: Column) =>
    table.depths && position === 0 && subject ? (
      <Link {...subject}>{item.depth ? subject.name.split(".").at(-1) : subject.name}</Link>
    ) : (
      <Value cell={cells[position] ?? null} column={column} fullBar={fullBar} />
    );
  return (
    <Fragment>
      <tr class={subject && idOf(subject) === parameter("select") ? "selected" : ""} onClick={followFirstLink}>
        {columns.map(([position, column]) => (
          <td key={column.key} data-column={column.key} class={isNumeric(column) ? "number" : `of-${column.unit}`}>
            {position === 0 && (table.depths || details.length > 0) ? (
              <div class="opens" style={{ "--depth": item.depth }}>
                <button
                  type="button"
                  class="opener"
                  disabled={!item.children.length && !details.length}
                  aria-label={`Open ${cells[0] ?? "row"}`}
                  aria-expanded={isOpen}
                  onClick={() => toggle(item)}
                />
                <div>{valueAt(position, column)}</div>
              </div>
            ) : (
              valueAt(position, column)
            )}
          </td>
        ))}
      </tr>
      {details.length > 0 && isOpen && (
        <tr class="details">
          <td colSpan={columns.length}>
            {details.map(
              ([position, column]) =>
                cells[position] && (
                  <p key={column.key}>
                    {column.title}: <code>{cells[position]}</code>
                  </p>
                ),
            )}
          </td>
        </tr>
      )}
    </Fragment>
  );
}

/** The pointer may click anywhere in a row. The keyboard has the link itself. */
export function followFirstLink(event: MouseEvent) {
  if ((event.target as Element).closest("a, button") || getSelection()?.toString()) return;
  const link = (event.currentTarget as Element).querySelector("a");
  link?.focus({ preventScroll: true });
  link?.click();
}

/** All of a table's bars have one scale, so that they can be compared across columns. */
function largestBar(table: Table): number {
  const sizes = table.rows.flatMap((cells) => cells.filter((_, position) => table.columns[position]?.has_bar));
  return Math.max(1, ...sizes.map((cell) => Math.abs(Number(cell))));
}
