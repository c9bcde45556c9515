import { change, changeGradually, chosen, parameter } from "../address";
import type { Tables } from "../content";
import { Choice, Lead, Notes, Reduction, Search, Switch } from "../parts/controls";
import { type Flame, FlameGraph } from "../parts/flame-graph";
import { filter } from "../selection/thing";
import { duration } from "../units";
import { TablesBelow } from "./tables";

export interface Python extends Tables {
  graphs: { title: string; unit: string; own: Flame | null; all: Flame }[];
}

export function PythonView({ view }: { view: Python }) {
  const graph = chosen(view.graphs, "graph");
  const [showsLibraries, text] = [parameter("libraries"), parameter("search")];
  const flame = graph && ((!showsLibraries && graph.own) || graph.all);
  const choose = ({ title }: { title: string }) => change({ graph: title, zoom: "" });
  return (
    <>
      <Lead text={view.lead} />
      <Notes notes={view.notes} />
      {graph && flame && (
        <>
          <div class="controls">
            <Choice label="Stacks" options={view.graphs} chosen={graph} choose={choose} />
            {graph.own && <Switch label="Library frames" name="libraries" clears="zoom" />}
            <Search of="Frames" text={text} set={(search) => changeGradually({ search })} />
          </div>
          <FlameGraph
            key={`${graph.title} ${showsLibraries}`}
            flame={flame}
            unit={graph.unit}
            text={text}
            at={filter()?.name}
          />
          {flame.left_out_below_ns !== null && (
            <Reduction file="stacks.speedscope.json">
              Calls of {duration(flame.left_out_below_ns)} or less are left out.
            </Reduction>
          )}
        </>
      )}
      <TablesBelow tables={view.tables} firstRows={20} />
    </>
  );
}
