import type { Tables } from "../content";
import { Notes } from "../parts/controls";
import { Link } from "../selection/link";
import { count } from "../units";
import { TablesView } from "./tables";

interface Frame {
  place: string | null;
  function: string | null;
  is_users: boolean;
}

interface Hang extends Tables {
  headline: string;
  threads: { title: string; frames: Frame[] }[];
  total_threads: number;
}

export function HangView({ view }: { view: Hang }) {
  return (
    <>
      <Notes notes={[view.headline]} isTrouble />
      <TablesView view={view} />
      {view.threads.length > 0 && <h2>Every thread, with its innermost call last</h2>}
      {view.threads.map((thread) => (
        <article key={thread} class="card listing">
          <h3>{thread.title}</h3>
          <ol class="stack">
            {thread.frames.map((frame) => (
              <li key={frame} class={frame.is_users ? "" : "quiet"}>
                {frame.is_users && frame.place ? <Link kind="line" name={frame.place} /> : <code>{frame.place}</code>}{" "}
                in {frame.function}
              </li>
            ))}
          </ol>
        </article>
      ))}
      {view.total_threads > view.threads.length && (
        <p class="reduction">
          These are {count(view.threads.length)} of {count(view.total_threads)} stacks. <code>stepscope hang</code> has
          all.
        </p>
      )}
    </>
  );
}
