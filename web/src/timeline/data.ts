// A step as stepscope/report/tracks.py lays it out.

export interface Track {
  title: string;
  /** Row N holds the slices from bounds[N] up to bounds[N + 1], in order of start. */
  bounds: number[];
  /** For equal stretches of the span, the share taken by slices that were left out. */
  density: number[] | null;
}

/** A position among the phases or -1, and then positions in `Timeline.texts`. */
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
