// Draws what is in view. The work follows the number of pixels, not of slices.
import { content } from "../content";
import { linearAxis } from "../parts/chart";
import { duration, timeUnit } from "../units";
import { HEADER, type Layout, ROW, type Row } from "./layout";

export const RULER = 24;
const FONT = "12px system-ui, sans-serif";
const CHARACTER = 6.4;
const MOST_LINKS = 400;

export interface Scene {
  layout: Layout;
  texts: string[];
  /** Only the slices marked here keep their colour. If it is null, all do. */
  emphasis: number[] | null;
  selected: number | null;
  /** Each of these slices of device work gets a line to its launch. */
  linked: number[];
}

export interface Viewport {
  from: number;
  to: number;
  scrolled: number;
  width: number;
  height: number;
}

export interface Colours {
  phases: string[];
  noPhase: string;
  ink: string;
  quiet: string;
  line: string;
  paper: string;
}

/** A canvas cannot use the style's variables, so each is resolved on an element. */
export function readColours(element: HTMLElement): Colours {
  const resolve = (name: string) => {
    element.style.color = `var(--${name})`;
    return getComputedStyle(element).color;
  };
  return {
    phases: content.phases.map((phase) => resolve(`phase-${phase}`)),
    noPhase: resolve("no-phase"),
    ink: resolve("ink"),
    quiet: resolve("quiet"),
    line: resolve("line"),
    paper: resolve("card"),
  };
}

export function paint(pen: CanvasRenderingContext2D, scene: Scene, view: Viewport, colours: Colours): void {
  const { layout } = scene;
  const pixels = view.width / (view.to - view.from);
  const x = (time: number) => (time - view.from) * pixels;
  const y = (top: number) => top - view.scrolled + RULER;
  const isInView = (top: number) => y(top) > -HEADER && y(top) < view.height;
  const [unit] = timeUnit(view.to);
  const { ticks } = linearAxis("", timeUnit(view.to), [view.from, view.to], [0, view.width]);

  function drawRow(row: Row) {
    const [top, isIdle] = [y(row.top), row.track.kind === "idle"];
    let slice = layout.endingAfter(row, view.from);
    while (slice < row.stop && layout.start(slice) < view.to) {
      const left = Math.max(x(layout.start(slice)), 0);
      const width = Math.max(Math.min(x(layout.end(slice)), view.width) - left, 1);
      // Of the slices that end within this pixel, one is drawn: one that is sought, if there is any.
      const next = width > 1 ? slice + 1 : layout.endingAfter(row, view.from + (left + 1) / pixels, slice + 1);
      while (scene.emphasis && !scene.emphasis[slice] && slice + 1 < next) slice++;
      const [phase, name] = layout.lookOf(slice);
      const isFaded = scene.emphasis !== null && !scene.emphasis[slice];
      pen.globalAlpha = isFaded ? 0.2 : isIdle ? 0.35 : 1;
      pen.fillStyle = colours.phases[phase] ?? colours.noPhase;
      pen.fillRect(left, top, width > 3 ? width - 0.75 : width, ROW - 1);
      pen.globalAlpha = 1;
      if (width > 5 * CHARACTER) {
        const [text, room] = [
          isIdle ? `idle for ${duration(layout.end(slice) - layout.start(slice))}` : (scene.texts[name] ?? ""),
          Math.floor((width - 6) / CHARACTER),
        ];
        pen.fillStyle = isFaded ? colours.quiet : isIdle ? colours.ink : "#111";
        pen.fillText(text.length > room ? `${text.slice(0, room - 1)}…` : text, left + 3, top + ROW / 2, width - 6);
      }
      slice = next;
    }
  }

  function drawDensity(density: number[], top: number) {
    const bin = layout.step.span_ns / density.length;
    pen.fillStyle = colours.quiet;
    density.forEach((share, at) => {
      const [left, right] = [Math.max(x(at * bin), 0), Math.min(x((at + 1) * bin), view.width)];
      if (share && right > left) pen.fillRect(left, top + ROW - 1, right - left, -Math.max(share * (ROW - 2), 1));
    });
  }

  function drawLinks() {
    const launchOf = (work: number) => layout.step.launch[work] as number;
    const crossing = scene.linked.filter(
      (work) => layout.start(work) > view.from && layout.start(launchOf(work)) < view.to,
    );
    const stride = Math.ceil(crossing.length / MOST_LINKS);
    pen.globalAlpha = crossing.length > 30 ? 0.25 : 0.9;
    for (let at = 0; at < crossing.length; at += stride) {
      const work = crossing[at] as number;
      const [left, bottom] = [x(layout.start(launchOf(work))), y(layout.rowOf(launchOf(work)).top)];
      const [right, top] = [x(layout.start(work)), y(layout.rowOf(work).top) + ROW - 1];
      pen.beginPath();
      pen.moveTo(left, bottom);
      pen.lineTo(right, top);
      pen.stroke();
      pen.fillRect(right - 1.5, top - 1.5, 3, 3);
    }
    pen.globalAlpha = 1;
  }

  pen.font = FONT;
  pen.textBaseline = "middle";
  pen.fillStyle = colours.paper;
  pen.fillRect(0, 0, view.width, view.height);
  pen.fillStyle = colours.line;
  for (const [time] of ticks) pen.fillRect(Math.round(x(time)), 0, 1, view.height);
  for (const row of layout.rows) if (isInView(row.top)) drawRow(row);
  for (const { track, top, densityTop } of layout.tracks) {
    if (track.density && isInView(densityTop)) drawDensity(track.density, y(densityTop));
    pen.fillStyle = colours.ink;
    if (isInView(top)) pen.fillText(track.title, 2, y(top) + HEADER / 2 + 2);
  }
  pen.fillStyle = pen.strokeStyle = colours.ink;
  pen.lineWidth = 1;
  drawLinks();
  if (scene.selected !== null) {
    const [left, right] = [
      Math.max(x(layout.start(scene.selected)), -9),
      Math.min(x(layout.end(scene.selected)), view.width + 9),
    ];
    pen.lineWidth = 2;
    if (right >= left) pen.strokeRect(left, y(layout.rowOf(scene.selected).top), Math.max(right - left, 1), ROW - 1);
  }
  pen.fillStyle = colours.paper;
  pen.fillRect(0, 0, view.width, RULER - 2);
  pen.fillStyle = colours.quiet;
  for (const [time, label] of ticks) {
    pen.fillRect(Math.round(x(time)), 4, 1, RULER - 6);
    const text = `${label} ${unit}`;
    if (x(time) + text.length * CHARACTER < view.width) pen.fillText(text, x(time) + 4, RULER / 2);
  }
  // Many systems hide their scroll bars.
  if (y(layout.height) > view.height + 4) {
    pen.fillStyle = colours.ink;
    pen.fillRect(view.width - 150, view.height - ROW, 150, ROW);
    pen.fillStyle = colours.paper;
    pen.fillText("↓ drag up for more rows", view.width - 146, view.height - ROW / 2, 142);
  }
}
