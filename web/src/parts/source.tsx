import type { ComponentChildren } from "preact";
import { content } from "../content";

/** This is made by stepscope/output/html/source_text.py. */
export type Excerpt = { first: number; line: number; lines: string[] } | { missing: string };

interface Props {
  excerpt: Excerpt | null;
  function: string | null;
  /** This names the line. */
  children: ComponentChildren;
}

export function Source({ excerpt, function: name, children }: Props) {
  return (
    <figure class="source">
      <figcaption>
        {children}
        {name && !name.startsWith("<") && ` in ${name}`}
        {excerpt && "missing" in excerpt && <span class="quiet"> · {excerpt.missing}</span>}
      </figcaption>
      {excerpt && "lines" in excerpt && (
        <pre>
          {excerpt.lines.map((text, offset) => {
            const line = excerpt.first + offset;
            const Tag = line === excerpt.line ? "mark" : "span";
            return (
              <Tag key={line} data-line={line}>
                {text}
                {"\n"}
              </Tag>
            );
          })}
        </pre>
      )}
    </figure>
  );
}

/** Shows a line's text, if the page has it. */
export function Quoted({ place }: { place: string }) {
  const quoted = content.connections?.quoted.find((each) => each.place === place);
  return quoted?.excerpt && "lines" in quoted.excerpt ? (
    <Source {...quoted}>
      <code>{place.split(/[/\\]/).at(-1)}</code>
    </Source>
  ) : null;
}
