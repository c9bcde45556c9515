// What stepscope/report puts into the page. Times are nanoseconds, and unknown is null.

export type TextUnit = "text" | "code" | "place" | "detail" | "hidden" | "phase" | "category";
export type NumberUnit =
  "ns" | "bytes" | "count" | "flops" | "flops/s" | "bytes/s" | "share" | "ratio" | "+ns" | "+bytes";
export type Cell = string | number | boolean | null;

export interface Column {
  key: string;
  title: string;
  unit: TextUnit | NumberUnit | "yes";
  help: string;
  has_bar: boolean;
}

export interface Table {
  columns: Column[];
  rows: Cell[][];
  total: number;
  /** If the rows are a tree, in the order of a walk through it. */
  depths?: number[];
}

export interface TitledTable {
  title: string;
  table: Table;
}

export type Parameters = Record<string, string>;

export interface Finding {
  kind: string;
  title: string;
  fix: string;
  evidence: string[];
  place: string | null;
  function: string | null;
  saving_ns: number;
  saving_low_ns: number;
  saving_high_ns: number;
  share: number;
  excerpt: { first: number; line: number; lines: string[] } | { missing: string } | null;
  links: { text: string; view: ViewName; parameters: Parameters }[];
}

interface Noted {
  notes: string[];
}

export interface Overview extends Noted {
  step: (Noted & { title: string; ns: number; details: string[]; caption: string; phases: number[] }) | null;
  trouble: string[];
  findings: Finding[];
  verdict: string | null;
  finding_notes: string[];
  stalls: { title: string; rows: { text: string; place: string | null }[]; remark: string } | null;
  figures: (Noted & { title: string; value: string; text: string; view: ViewName | null })[];
  largest: (Noted & {
    title: string;
    unit: string;
    view: ViewName;
    rows: { name: string; ns: number; share: number }[];
  })[];
  facts: string[];
  absent: { views: ViewName[]; why: string }[];
}

export interface StepBar {
  first: number;
  last: number;
  kind: string;
  phases: number[];
  slowest_ns: number;
  warmup: boolean;
  window: boolean;
  outliers: number;
}

export interface Steps extends Noted {
  lead: string;
  is_reduced: boolean;
  bars: StepBar[];
  kind: string;
  median_ns: number | null;
  ceiling_ns: number;
  outliers: Table;
}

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

export interface Timeline extends Noted {
  steps: TimelineStep[];
  texts: string[];
}

export interface Tables extends Noted {
  lead: string;
  tables: TitledTable[];
}

export interface RankBar {
  /** The latest of the ranks from `first` to `last`, which the bar is of. */
  rank: number;
  first: number;
  last: number;
  is_late: boolean;
  /** Its own work, exposed transfer and exposed waiting. */
  parts: number[];
}

export interface Ranks extends Tables {
  headline: string;
  bars: RankBar[];
}

/** Boxes come after their parents, and box 0 is the root. */
export interface Flame {
  parent: number[];
  name: string[];
  place: (string | null)[];
  is_users: number[];
  ns: number[];
  left_out_below_ns: number | null;
}

export interface Python extends Noted {
  lead: string;
  graphs: { title: string; unit: string; own: Flame | null; all: Flame }[];
  lines: Table;
}

export interface Point {
  name: string;
  shapes: string;
  place: string | null;
  phase: string | null;
  precision: string | null;
  duration_ns: number;
  intensity: number;
  flops_per_second: number;
  efficiency: number | null;
}

export interface Roofline extends Noted {
  lead: string;
  points: Point[];
  bandwidth: number | null;
  roofs: { precision: string; flops: number }[];
  table: Table;
}

export interface History {
  title: string;
  ns: number[];
  phase: (string | null)[];
  categories: { name: string; bytes: number[]; at_peak: number }[];
  reserved: number[] | null;
  peak_ns: number;
  peak_bytes: number;
}

export interface Readings {
  name: string;
  ns: number[];
  bytes: number[];
}

export interface Memory extends Noted {
  lead: string;
  trouble: string[];
  history: History | null;
  owners: Table;
  over_the_run: Readings[];
}

export interface Side {
  title: string;
  name: string;
  phases: number[];
  run_means_ns: number[];
  findings: Finding[];
}

export interface Diff extends Noted {
  verdict: "slower" | "faster" | "no_change" | "unknown";
  headline: string;
  details: string[];
  change: number | null;
  change_low: number | null;
  change_high: number | null;
  confidence: number;
  threshold: number | null;
  per_step: boolean;
  sides: Side[];
  tables: TitledTable[];
  caveat: string;
}

export interface Views {
  overview: Overview;
  steps: Steps;
  ranks: Ranks;
  timeline: Timeline;
  modules: Tables;
  operators: Tables;
  kernels: Tables;
  python: Python;
  roofline: Roofline;
  memory: Memory;
  diff: Diff;
}

export type ViewName = keyof Views;

interface Content {
  title: string;
  setting: string;
  command: string | null;
  /** As a shell takes it. */
  source: string | null;
  is_shared: boolean;
  version: string;
  phases: string[];
  views: Partial<Views>;
}

export const content: Content = JSON.parse(document.getElementById("content")?.textContent ?? "");
