import type { Cell, Column } from "../content";
import { Link, Wrapping } from "../selection/link";
import { isKind, namesIn } from "../selection/thing";
import { FORMATS, type NumberUnit } from "../units";
import { Swatch } from "./controls";
import { categoryColour, phaseColour } from "./theme";

export const isNumeric = (column: Column) => column.unit in FORMATS;

/** `fullBar` is the figure that fills a bar. Without it there is none. */
export function Value({ cell, column, fullBar }: { cell: Cell; column: Column; fullBar?: number }) {
  const { unit } = column;
  if (cell === null || cell === "") return isNumeric(column) ? <span class="quiet">–</span> : null;
  if (isKind(unit)) {
    return <>{namesIn(cell).flatMap((name, at) => [at > 0 && ", ", <Link key={name} kind={unit} name={name} />])}</>;
  }
  if (typeof cell === "boolean") return <>{cell ? "yes" : "no"}</>;
  if (typeof cell === "number") {
    const direction = unit.startsWith("+") ? (cell > 0 ? "worse" : "better") : "";
    const tint = column.key.match(/^(forward|backward)_/)?.[1];
    return (
      <>
        {FORMATS[unit as NumberUnit](cell)}
        {column.has_bar && fullBar && (
          <span class="meter">
            <i
              class={direction}
              style={{ width: `${(100 * Math.abs(cell)) / fullBar}%`, background: tint && phaseColour(tint) }}
            />
          </span>
        )}
      </>
    );
  }
  const text = String(cell);
  if (unit === "phase") return <Swatch colour={phaseColour(text)}>{text}</Swatch>;
  if (unit === "category") return <Swatch colour={categoryColour(text)}>{text}</Swatch>;
  if (unit === "code") return <Wrapping text={text} />;
  return <span class="phrase">{text}</span>;
}
