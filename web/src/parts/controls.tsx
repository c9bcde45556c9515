// The small pieces that every view uses.
import type { ComponentChildren } from "preact";
import { content } from "../content";
import { go, type Route } from "../route";
import { phaseColour } from "./theme";

/** Shows a sentence that was written for the terminal, where commands stand in backticks. */
export function Prose({ text }: { text: string }) {
  return <>{text.split(/`([^`]+)`/).map((part, position) => (position % 2 ? <code key={part}>{part}</code> : part))}</>;
}

export function Lead({ text }: { text: string }) {
  return (
    <p class="lead">
      <Prose text={text} />
    </p>
  );
}

export function Notes({ notes, isTrouble }: { notes: string[]; isTrouble?: boolean }) {
  return notes.length ? (
    <ul class={isTrouble ? "notes trouble" : "notes"} aria-label="Notes">
      {notes.map((note) => (
        <li key={note}>
          <Prose text={note} />
        </li>
      ))}
    </ul>
  ) : null;
}

export function Swatch({ colour, children }: { colour: string; children: ComponentChildren }) {
  return (
    <span class="keyed">
      <i class="swatch" style={{ background: colour }} />
      {children}
    </span>
  );
}

export function PhaseLegend({ title, children }: { title?: string; children?: ComponentChildren }) {
  return (
    <div class="legend">
      {title && <span class="quiet">{title}</span>}
      {content.phases.map((phase) => (
        <Swatch key={phase} colour={phaseColour(phase)}>
          {phase}
        </Swatch>
      ))}
      {children}
    </div>
  );
}

interface ChoiceProps {
  label: string;
  options: { title: string }[];
  chosen: number;
  choose: (position: number) => void;
}

export function Choice({ label, options, chosen, choose }: ChoiceProps) {
  return options.length > 1 ? (
    <fieldset class="choice" aria-label={label}>
      {options.map(({ title }, position) => (
        <button key={title} type="button" aria-pressed={position === chosen} onClick={() => choose(position)}>
          {title}
        </button>
      ))}
    </fieldset>
  ) : null;
}

export function Switch({ label, isOn, set }: { label: string; isOn: boolean; set: (isOn: boolean) => void }) {
  return (
    <label class="keyed">
      <input type="checkbox" checked={isOn} onChange={(event) => set(event.currentTarget.checked)} />
      {label}
    </label>
  );
}

export function Search({ text, set }: { text: string; set: (text: string) => void }) {
  return (
    <input
      type="search"
      placeholder="Search"
      aria-label="Search"
      value={text}
      onInput={(event) => set(event.currentTarget.value)}
    />
  );
}

/** Names the line that a finding's link has narrowed the view to, and clears it on a click. */
export function LineFilter({ route }: { route: Route }) {
  return route.parameters.at ? (
    <button type="button" class="filter" title="Show everything" onClick={() => go(route, { at: "" })}>
      <code>{route.parameters.at}</code> ×
    </button>
  ) : null;
}

/** Says what was left out, and how to get all of it. */
export function Reduction({ file, children }: { file: string; children: ComponentChildren }) {
  return (
    <p class="reduction">
      {children}{" "}
      {content.source ? (
        <>
          For all of it, run{" "}
          <code>
            stepscope export {content.source} -o {file}
          </code>
        </>
      ) : (
        "--format csv gives all of it."
      )}
    </p>
  );
}
