import type { Tables } from "../content";
import { Notes } from "../parts/controls";
import { TablesView } from "./tables";

export interface Trials extends Tables {
  patches: { file: string; sentence: string; remarks: string[]; lines: string[] }[];
  verdict: string | null;
}

export function TrialsView({ view }: { view: Trials }) {
  return (
    <>
      {view.verdict && <h2>{view.verdict}</h2>}
      <TablesView view={view} />
      {view.patches.map((patch) => (
        <article key={patch.file} class="card cause">
          <h2>{patch.sentence}</h2>
          <Notes notes={patch.remarks} />
          {patch.lines.length > 0 && <Diff file={patch.file} lines={patch.lines} />}
        </article>
      ))}
    </>
  );
}

function Diff({ file, lines }: { file: string; lines: string[] }) {
  return (
    <figure class="source patch">
      <figcaption>
        <code>{file}</code>
      </figcaption>
      <pre>
        {lines.map((line) => {
          const Tag = /^(\+\+\+|---) /.test(line) ? "b" : line[0] === "+" ? "ins" : line[0] === "-" ? "del" : "span";
          return <Tag>{`${line}\n`}</Tag>;
        })}
      </pre>
    </figure>
  );
}
