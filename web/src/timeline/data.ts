// These are the timelines as stepscope/output/html/tracks.py lays them out.
import type { Noted } from "../content";

export interface Track {
  title: string;
  kind: string;
  /** That of its device or thread. */
  number: number | null;
  /** Row N holds the slices from bounds[N] up to bounds[N + 1], in order of start. */
  bounds: number[];
  /** The span is cut into equal parts, and each has here the share of it that left-out slices take. */
  density: number[] | null;
}

/** `phase` is a position among the phases or -1, and the others are positions in `Timeline.texts`. */
export type Look = [
  phase: number,
  name: number,
  detail: number,
  line: number,
  module: number,
  operator: number,
  kernel: number,
];

/** `next` is the slice that ends the gap, or -1. The rest divides its length among its causes. */
export type Gap = [slice: number, next: number, host: number, sync: number, launch: number, unknown: number];

export interface TimelineStep {
  /** This names it in an address. It is the step's number, if it is a step. */
  key: string;
  title: string;
  lead: string;
  span_ns: number;
  tracks: Track[];
  /** Each start is given from the one before, which takes half as many digits. */
  start_after: number[];
  length: number[];
  look: number[];
  looks: Look[];
  /** The slice that launched each slice, or -1. */
  launch: number[];
  critical: number[] | null;
  /** The critical path's own row repeats work from the streams. */
  copies: [copy: number, original: number][];
  gaps: Gap[];
  left_out: number;
  left_out_below_ns: number | null;
}

export interface Timeline extends Noted {
  steps: TimelineStep[];
  texts: string[];
  longest_gaps: { step: string; device: number; start_ns: number }[];
}
