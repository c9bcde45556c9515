// This is what stepscope/output/html/page.py puts into the page. Times are nanoseconds, and unknown is null.
import type { Connections } from "./selection/causes";
import type { Kind } from "./selection/thing";
import type { NumberUnit } from "./units";

export type Cell = string | string[] | number | boolean | null;

export interface Column {
  key: string;
  title: string;
  unit: Kind | NumberUnit | "text" | "code" | "detail" | "phase" | "category" | "yes";
  help: string;
  has_bar: boolean;
}

export interface Table {
  title: string;
  columns: Column[];
  rows: Cell[][];
  total: number;
  /** Where the rows are a tree, they come depth first and each has its depth here. */
  depths?: number[];
  /** The figure that fills a bar. Without it, the largest in the table does. */
  full_bar?: number;
}

export interface Noted {
  notes: string[];
}

export interface Tables extends Noted {
  lead: string;
  tables: Table[];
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
  views: Record<string, Partial<Tables>>;
  /** A page without these, such as a comparison, has nothing to select. */
  connections: Connections | null;
}

export const content: Content = JSON.parse(document.getElementById("content")?.textContent ?? "");

export const viewData = <View>(name: string) => content.views[name] as View | undefined;
