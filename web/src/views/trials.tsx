import { Notes, Prose } from "./controls";

export interface Tuning {
  baseline: string;
  rows: { outcome: string; gains: boolean; label: string; place: string | null; results: string; memory: string }[];
  remarks: string[];
  patches: { file: string; sentence: string; remarks: string[]; lines: string[] }[];
  verdict: string | null;
}

const TITLES = ["Measured speed-up", "Change", "Where", "Results", "Memory"];

export function TuningSection({ tuning }: { tuning: Tuning }) {
  return (
    <section aria-label="Trials">
      <div class="heading">
        <h2>What was tried</h2>
        <p class="quiet">{tuning.baseline}</p>
      </div>
      {tuning.patches.map((patch) => (
        <article key={patch.file} class="card cause">
          <h3>{patch.sentence}</h3>
          <Notes notes={patch.remarks} />
          {patch.lines.length > 0 && <Diff file={patch.file} lines={patch.lines} />}
        </article>
      ))}
      {tuning.verdict && <p>{tuning.verdict}</p>}
      {tuning.rows.length > 0 && (
        <div class="card scrolls">
          <table>
            <thead>
              <tr>
                {TITLES.map((title) => (
                  <th key={title}>{title}</th>
                ))}
              </tr>
            </thead>
            <tbody>
              {tuning.rows.map((row) => (
                <tr key={row}>
                  <td class={row.gains ? "gains" : "quiet"}>{row.outcome}</td>
                  <td>
                    <code>{row.label}</code>
                  </td>
                  <td>{row.place && <code>{row.place}</code>}</td>
                  <td>{row.results}</td>
                  <td>{row.memory}</td>
                </tr>
              ))}
            </tbody>
          </table>
        </div>
      )}
      {tuning.remarks.map((remark) => (
        <p key={remark} class="quiet">
          <Prose text={remark} />
        </p>
      ))}
    </section>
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
