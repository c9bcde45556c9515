// The view and its state live in the address, so that Back works and a view can be linked to.
import { useEffect, useState } from "preact/hooks";
import { content, type Parameters } from "./content";

export const titleOf = (view: string) => view.charAt(0).toUpperCase() + view.slice(1).replaceAll("_", " ");

export const viewNames = Object.keys(content.views) as [string, ...string[]];

export interface Route {
  view: string;
  parameters: Parameters;
}

export function href(view: string, parameters: Parameters = {}): string {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();
  return `#${view}${query && `?${query}`}`;
}

export function go(route: Route, changes: Parameters): void {
  location.hash = href(route.view, { ...route.parameters, ...changes });
}

/** The item that a parameter names by its position, or else the first. */
export function chosen<Item>(items: Item[], position: string | undefined): [Item | undefined, number] {
  const index = items[Number(position)] === undefined ? 0 : Number(position);
  return [items[index], index];
}

function current(): Route {
  const [name, query] = location.hash.slice(1).split("?");
  const view = viewNames.find((each) => each === name) ?? viewNames[0];
  return { view, parameters: Object.fromEntries(new URLSearchParams(query)) };
}

export function useRoute(): Route {
  const [route, setRoute] = useState(current);
  useEffect(() => {
    const update = () => setRoute(current());
    update();
    addEventListener("hashchange", update);
    return () => removeEventListener("hashchange", update);
  }, []);
  return route;
}
