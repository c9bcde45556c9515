// The small pieces that every view uses.
import type { ComponentChildren } from "preact";
import { change, parameter } from "../address";
import { content } from "../content";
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
    <ul class={isTrouble ? "notes trouble" : "notes"} aria-label={isTrouble ? "Trouble" : "Notes"}>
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

interface ChoiceProps<Option> {
  label: string;
  options: Option[];
  chosen: Option | undefined;
  choose: (option: Option) => void;
}

const MOST_BUTTONS = 5;

export function Choice<Option extends { title: string }>({ label, options, chosen, choose }: ChoiceProps<Option>) {
  if (options.length > MOST_BUTTONS) {
    return (
      <select aria-label={label} onChange={(event) => choose(options[event.currentTarget.selectedIndex] as Option)}>
        {options.map((option) => (
          <option key={option} selected={option === chosen}>
            {option.title}
          </option>
        ))}
      </select>
    );
  }
  return options.length > 1 ? (
    <fieldset class="choice" aria-label={label}>
      {options.map((option) => (
        <button key={option.title} type="button" aria-pressed={option === chosen} onClick={() => choose(option)}>
          {option.title}
        </button>
      ))}
    </fieldset>
  ) : null;
}

/** Turns the parameter `name` on and off. A change also takes out the one that it `clears`. */
export function Switch({ label, name, clears = name }: { label: string; name: string; clears?: string }) {
  const set = (isOn: boolean) => change({ [clears]: "", [name]: isOn ? "1" : "" });
  return (
    <label class="keyed">
      <input type="checkbox" checked={!!parameter(name)} onChange={(event) => set(event.currentTarget.checked)} />
      {label}
    </label>
  );
}

export function Search({ of, text, set }: { of: string; text: string; set: (text: string) => void }) {
  return (
    <input
      type="search"
      placeholder="Search"
      aria-label={`Search: ${of}`}
      value={text}
      onInput={(event) => set(event.currentTarget.value)}
    />
  );
}

export function OtherRank({ rank }: { rank: number | string }) {
  return (
    <>
      For that rank's own report, run{" "}
      <code>
        stepscope report {content.source} --rank {rank} -o rank.html
      </code>
    </>
  );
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
