import { type ComponentType, render } from "preact";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { content, type ViewName, type Views } from "./content";
import { Theme } from "./parts/theme";
import { href, type Route, useRoute, VIEW_TITLES, viewNames } from "./route";
import { DiffView } from "./views/diff";
import { MemoryView } from "./views/memory";
import { OverviewView } from "./views/overview";
import { PythonView } from "./views/python";
import { RanksView } from "./views/ranks";
import { RooflineView } from "./views/roofline";
import { StepsView } from "./views/steps";
import { TablesView } from "./views/tables";
import { TimelineView } from "./views/timeline";

const COMPONENTS: { [Name in ViewName]: ComponentType<{ view: Views[Name]; route: Route }> } = {
  overview: OverviewView,
  steps: StepsView,
  ranks: RanksView,
  timeline: TimelineView,
  modules: TablesView,
  operators: TablesView,
  kernels: TablesView,
  python: PythonView,
  roofline: RooflineView,
  memory: MemoryView,
  diff: DiffView,
};

function View<Name extends ViewName>({ name, route }: { name: Name; route: Route }) {
  const Component: ComponentType<{ view: Views[Name]; route: Route }> = COMPONENTS[name];
  return <Component view={content.views[name] as Views[Name]} route={route} />;
}

const systemTheme = matchMedia("(prefers-color-scheme: dark)");
const scrolled = new Map<ViewName, number>();

function App() {
  const route = useRoute();
  const [isDark, setDark] = useState(systemTheme.matches);
  // Before the children's effects, which read colours from the style.
  document.documentElement.style.colorScheme = isDark ? "dark" : "light";
  useEffect(() => {
    systemTheme.onchange = (event) => setDark(event.matches);
  }, []);
  useLayoutEffect(() => {
    scrollTo(0, scrolled.get(route.view) ?? 0);
    window.onscroll = () => scrolled.set(route.view, scrollY);
    const strip = document.querySelector("nav");
    const tab = strip?.querySelector<HTMLElement>("[aria-current]");
    if (strip && tab) strip.scrollLeft = tab.offsetLeft - strip.clientWidth / 2;
  }, [route.view]);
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
          <button type="button" onClick={() => setDark(!isDark)}>
            {isDark ? "Light" : "Dark"}
          </button>
        </div>
        {viewNames.length > 1 && (
          <nav aria-label="Views">
            {viewNames.map((name) => (
              <a key={name} href={href(name)} aria-current={name === route.view ? "page" : undefined}>
                {VIEW_TITLES[name]}
              </a>
            ))}
          </nav>
        )}
      </header>
      <main data-view={route.view} aria-label={VIEW_TITLES[route.view]}>
        <View key={route.view} name={route.view} route={route} />
      </main>
      <footer class="quiet">
        {content.command && <code>{content.command}</code>}
        <p>
          Made by stepscope {content.version}.{" "}
          {content.is_shared
            ? "Source text, folders and the command line were left out."
            : "It can hold paths and source; --share makes one without."}
        </p>
      </footer>
    </Theme.Provider>
  );
}

const page = document.getElementById("page") as HTMLElement;
page.replaceChildren();
render(<App />, page);
