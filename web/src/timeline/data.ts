// This is a step as stepscope/output/html/tracks.py lays it out.

export interface Track {
  title: string;
  /** Row N holds the slices from bounds[N] up to bounds[N + 1], in order of start. */
  bounds: number[];
  /** The span is cut into equal parts, and each has here the share of it that left-out slices take. */
  density: number[] | null;
}

/** `phase` is a position among the phases or -1, and the others are positions in `Timeline.texts`. */
export type Look = [phase: number, name: number, place: number, module: number, detail: number];

export interface TimelineStep {
  title: string;
  lead: string;
  span_ns: number;
  tracks: Track[];
  start: number[];
  length: number[];
  look: number[];
  looks: Look[];
  /** The slice that launched each slice, or -1. */
  launch: number[];
  critical: number[] | null;
  left_out: number;
  left_out_below_ns: number | null;
}
