import type { Noted, TitledTable } from "../content";
import { Choice, Lead, LineFilter, Notes } from "../parts/controls";
import { DataTable } from "../parts/table";
import { chosen, go, type Route, titleOf } from "../route";

export interface Tables extends Noted {
  lead: string;
  tables: TitledTable[];
}

export function TablesView({ view, route }: { view: Tables; route: Route }) {
  const [part, position] = chosen(view.tables, route.parameters.by);
  const choose = (by: number) => go(route, { by: String(by), at: "" });
  return (
    <>
      <div class="controls">
        <Lead text={view.lead} />
        <Choice label="Group" options={view.tables} chosen={position} choose={choose} />
      </div>
      <Notes notes={view.notes} />
      {part && (
        <DataTable key={position} table={part.table} label={titleOf(route.view)} at={route.parameters.at}>
          <LineFilter route={route} />
        </DataTable>
      )}
    </>
  );
}
