import { type ComponentType, render } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { type Arrival, change, currentView, follow, href, titleOf, viewNames } from "./address";
import { content } from "./content";
import { Theme, useTheme } from "./parts/theme";
import { describe, deselect, Inspector } from "./selection/inspector";
import { Link } from "./selection/link";
import { filter, selection } from "./selection/thing";
import * as drawn from "./views";
import { TablesView } from "./views/tables";

const components: Record<string, ComponentType<{ view: never }>> = drawn;

/** Renders the page again for each address, and puts the scroll and the focus where the visitor expects them. */
function useAddress(): () => void {
  const [arrival, arrive] = useState<Arrival>({ by: "history", scrolled: 0 });
  const opener = useRef<HTMLElement | SVGElement>(null);
  const focus = (element: HTMLElement | SVGElement | null) =>
    (element?.isConnected ? element : document.querySelector("main"))?.focus({ preventScroll: true });
  const close = () => {
    deselect();
    focus(opener.current);
  };
  useLayoutEffect(() => {
    follow((next) => {
      const active = document.activeElement as HTMLElement | null;
      if (selection() && active?.closest("main")) opener.current = active;
      arrive(next);
    });
    addEventListener("keydown", (event) => {
      if (event.key === "Escape" && selection() && !(event.target as Element).matches("input, select")) close();
    });
  }, []);
  useLayoutEffect(() => {
    const named = selection() ?? filter();
    document.title = [named && describe(named), titleOf(currentView()), content.title, "stepscope"]
      .filter(Boolean)
      .join(" - ");
    if (arrival.by === "control") return;
    if (arrival.by === "selection") opener.current?.scrollIntoView({ block: "nearest" });
    else scrollTo(0, arrival.by === "history" ? arrival.scrolled : 0);
    if (arrival.by !== "selection" && selection()) {
      document.querySelector("tr.selected, .stage")?.scrollIntoView({ block: "nearest" });
    }
    if (arrival.by !== "history" && !document.activeElement?.closest("nav")) {
      focus(document.getElementById("inspector"));
    }
  }, [arrival]);
  return close;
}

function App() {
  const closeInspector = useAddress();
  const [isDark, switchTheme] = useTheme();
  const [view, selected, narrowedTo] = [currentView(), selection(), filter()];
  const View = components[view] ?? TablesView;
  useLayoutEffect(() => {
    const strip = document.querySelector("nav");
    const tab = strip?.querySelector<HTMLElement>("[aria-current]");
    if (strip && tab) strip.scrollLeft = tab.offsetLeft - strip.clientWidth / 2;
  }, [view]);
  return (
    <Theme.Provider value={isDark}>
      <header>
        <div class="masthead">
          <div>
            <h1>
              <span class="brand">stepscope</span> {content.title}
            </h1>
            <p class="quiet">{content.setting}</p>
          </div>
          <button type="button" onClick={switchTheme}>
            {isDark ? "Light" : "Dark"}
          </button>
        </div>
        {viewNames.length > 1 && (
          <nav aria-label="Views">
            {viewNames.map((name) => (
              <a key={name} href={href(name)} aria-current={name === view ? "page" : undefined}>
                {titleOf(name)}
              </a>
            ))}
          </nav>
        )}
      </header>
      <main data-view={view} aria-label={titleOf(view)} tabindex={-1}>
        {narrowedTo && (
          <section class="filter" aria-label="Filter">
            <p>
              Narrowed to the {narrowedTo.kind} <Link {...narrowedTo} />
            </p>
            <button type="button" onClick={() => change({ in: "", open: "" })}>
              Show everything
            </button>
          </section>
        )}
        <View key={view} view={content.views[view] as never} />
      </main>
      <footer class="quiet">
        {content.command && <code>{content.command}</code>}
        <p>
          Made by stepscope {content.version}.{" "}
          {content.is_shared
            ? "Source text, folders and the command line were left out."
            : "This page can hold paths and source text, which --share leaves out."}
        </p>
      </footer>
      {selected && <Inspector thing={selected} close={closeInspector} />}
    </Theme.Provider>
  );
}

const page = document.getElementById("page") as HTMLElement;
page.replaceChildren();
render(<App />, page);
