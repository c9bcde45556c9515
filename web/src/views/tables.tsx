import { change, chosen, currentView } from "../address";
import { content, type Table, type Tables, viewData } from "../content";
import { Choice, Lead, Notes } from "../parts/controls";
import { DataTable } from "../parts/table";
import { narrowedTable } from "../selection/causes";
import { tablesWithin } from "../selection/leads";
import { filter, idOf } from "../selection/thing";
import { count } from "../units";

export function TablesView({ view }: { view: Tables }) {
  const thing = filter();
  const narrowed = thing && narrowedTable(currentView(), thing);
  const holding = narrowed ? [narrowed] : thing ? tablesWithin(currentView(), thing) : [];
  const tables = holding.length ? holding : view.tables;
  const table = chosen(tables, "by");
  const leftOut = narrowed && content.connections?.left_out;
  return (
    <>
      <div class="controls">
        <Lead text={view.lead} />
        <Choice label="Group" options={tables} chosen={table} choose={({ title }) => change({ by: title, open: "" })} />
      </div>
      <Notes notes={view.notes} />
      {table && (
        <DataTable table={table} within={narrowed ? null : thing}>
          {["operators", "kernels"].includes(currentView()) && <ModuleFilter />}
        </DataTable>
      )}
      {narrowed && <p class="reduction">Rates and other groupings are shown only for the whole capture.</p>}
      {!!leftOut && <p class="reduction">These sums leave out the {count(leftOut)} smallest parts of the capture.</p>}
    </>
  );
}

function ModuleFilter() {
  const thing = filter();
  const modules = viewData<Tables>("modules")?.tables[0]?.rows.map(([name]) => String(name));
  const choose = (name: string) => change({ in: name && idOf({ kind: "module", name }), open: "" });
  return modules ? (
    <label class="keyed">
      Module
      <select
        value={thing?.kind === "module" ? thing.name : ""}
        onChange={(event) => choose(event.currentTarget.value)}
      >
        <option value="">All</option>
        {modules.map((name) => (
          <option key={name}>{name}</option>
        ))}
      </select>
    </label>
  ) : null;
}

/** The tables under a view's chart. Under a filter, those with nothing of it are left out. */
export function TablesBelow({ tables, firstRows }: { tables: Table[]; firstRows: number }) {
  const thing = filter();
  const shown = thing ? tablesWithin(currentView(), thing) : tables;
  return shown.map((table) => (
    <DataTable key={table} table={table} prefix={`${tables.indexOf(table)}.`} firstRows={firstRows} within={thing}>
      <h2>{table.title}</h2>
    </DataTable>
  ));
}
