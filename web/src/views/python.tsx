import { useState } from "preact/hooks";
import type { Noted, Table } from "../content";
import { Choice, Lead, LineFilter, Notes, Reduction, Search, Switch } from "../parts/controls";
import { type Flame, FlameGraph } from "../parts/flame-graph";
import { DataTable } from "../parts/table";
import { chosen, go, type Route } from "../route";
import { duration } from "../units";

interface Python extends Noted {
  lead: string;
  graphs: { title: string; unit: string; own: Flame | null; all: Flame }[];
  lines: Table;
}

export function PythonView({ view, route }: { view: Python; route: Route }) {
  const [graph, position] = chosen(view.graphs, route.parameters.graph);
  const [showsLibraries, setShowsLibraries] = useState(false);
  const [text, setText] = useState("");
  const flame = graph && ((!showsLibraries && graph.own) || graph.all);
  const choose = (next: number) => go(route, { graph: String(next) });
  return (
    <>
      <Lead text={view.lead} />
      <Notes notes={view.notes} />
      {graph && flame && (
        <>
          <div class="controls">
            <Choice label="Stacks" options={view.graphs} chosen={position} choose={choose} />
            {graph.own && <Switch label="Library frames" isOn={showsLibraries} set={setShowsLibraries} />}
            <LineFilter route={route} />
            <Search text={text} set={setText} />
          </div>
          <FlameGraph
            key={`${position} ${showsLibraries}`}
            flame={flame}
            unit={graph.unit}
            text={text}
            at={route.parameters.at}
          />
          {flame.left_out_below_ns !== null && (
            <Reduction file="stacks.speedscope.json">
              Calls of {duration(flame.left_out_below_ns)} or less are left out.
            </Reduction>
          )}
        </>
      )}
      {view.lines.rows.length > 0 && (
        <DataTable table={view.lines} label="Lines" firstRows={20}>
          <h2>Lines of your code</h2>
        </DataTable>
      )}
    </>
  );
}
