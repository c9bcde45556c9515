// The address holds the view and all of its state, so that Back, reloading and a copied link give the same page.
// Components read it with `parameter` and change it with `change` or a link. They keep only what the pointer is on.
import { content } from "./content";

export type Parameters = Record<string, string>;

interface Address {
  view: string;
  parameters: Parameters;
}

/** How the page came to its address. A link that only selects something leaves the page where it is. */
export type Arrival = { by: "control" | "selection" | "link" } | { by: "history"; scrolled: number };

// Browsers refuse to rewrite the address more than a few times a second.
const REWRITE_MS = 350;

export const viewNames = Object.keys(content.views) as [string, ...string[]];
export const titleOf = (view: string) => view.charAt(0).toUpperCase() + view.slice(1).replaceAll("_", " ");

let address = parse(location.hash);
let announce = (_: Arrival) => {};
let gesture: string | undefined; // the parameter that is being changed gradually
let rewriting = 0;

export const currentView = () => address.view;
export const parameter = (name: string): string => address.parameters[name] ?? "";

export function href(view: string, parameters: Parameters = {}): string {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();
  return `#/${view}${query && `?${query.replaceAll("%3A", ":").replaceAll("%2F", "/")}`}`;
}

/** The present address, with some changes. An empty value takes its parameter out. */
export const hrefWith = (changes: Parameters) => href(address.view, { ...address.parameters, ...changes });

export const change = (changes: Parameters) => visit(hrefWith(changes), "control");

/** Changes that come in streams, as from typing or dragging, are one step for Back. */
export function changeGradually(changes: Parameters): void {
  const [changed] = Object.keys(changes);
  if (changed === gesture) {
    address = parse(hrefWith(changes));
    rewriting ||= setTimeout(rewrite, REWRITE_MS);
    announce({ by: "control" });
  } else if (hrefWith(changes) !== hrefWith({})) {
    change(changes);
    gesture = changed;
  }
}

/** The item that a parameter names by its title, or else the first. */
export function chosen<Item extends { title: string }>(items: Item[], name: string): Item | undefined {
  return items.find((item) => item.title === parameter(name)) ?? items[0];
}

export function follow(listener: (arrival: Arrival) => void): void {
  announce = listener;
  history.scrollRestoration = "manual";
  addEventListener("popstate", () => {
    clearTimeout(rewriting);
    [address, rewriting, gesture] = [parse(location.hash), 0, undefined];
    announce({ by: "history", scrolled: history.state?.scrolled ?? 0 });
  });
  addEventListener("click", (event) => {
    const target = (event.target as Element).closest("a")?.getAttribute("href");
    if (!target || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    const { view, parameters } = parse(target);
    const onlySelects = parameters.select && href(view, { ...parameters, select: "" }) === hrefWith({ select: "" });
    visit(target, onlySelects ? "selection" : "link");
  });
}

function visit(target: string, by: "control" | "selection" | "link"): void {
  if (target !== hrefWith({})) {
    rewrite();
    history.pushState(null, "", target);
    [address, gesture] = [parse(target), undefined];
  }
  announce({ by });
}

function rewrite(): void {
  clearTimeout(rewriting);
  rewriting = 0;
  history.replaceState({ scrolled: scrollY }, "", hrefWith({}));
}

function parse(hash: string): Address {
  const [, name, query] = hash.match(/^#?\/?([^?]*)\??(.*)$/s) ?? [];
  const view = viewNames.find((each) => each === name) ?? viewNames[0];
  return { view, parameters: Object.fromEntries(new URLSearchParams(query)) };
}
