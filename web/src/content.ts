// This is what stepscope/output/html/page.py puts into the page. Times are nanoseconds, and unknown is null.

export type TextUnit = "text" | "code" | "place" | "module" | "detail" | "hidden" | "phase" | "category";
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
  /** Where the rows are a tree, they come depth first and each has its depth here. */
  depths?: number[];
}

export interface TitledTable {
  title: string;
  table: Table;
}

export type Parameters = Record<string, string>;

export interface Noted {
  notes: string[];
}

interface Content {
  title: string;
  setting: string;
  command: string | null;
  /** The capture's path, quoted for a shell. */
  source: string | null;
  is_shared: boolean;
  version: string;
  phases: string[];
  /** The views by name, in the order of their tabs. Each one's component declares what it holds. */
  views: Record<string, Noted>;
}

export const content: Content = JSON.parse(document.getElementById("content")?.textContent ?? "");
