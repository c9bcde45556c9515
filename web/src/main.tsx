import { type ComponentType, render } from "preact";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { content } from "./content";
import { Theme } from "./parts/theme";
import { href, type Route, titleOf, useRoute, viewNames } from "./route";
import * as drawn from "./views";
import { TablesView } from "./views/tables";

function View({ route }: { route: Route }) {
  const components: Record<string, ComponentType<{ view: never; route: Route }>> = drawn;
  const Component = components[route.view] ?? TablesView;
  return <Component view={content.views[route.view] as never} route={route} />;
}

const systemTheme = matchMedia("(prefers-color-scheme: dark)");
const scrolled = new Map<string, number>();

function App() {
  const route = useRoute();
  const [isDark, setDark] = useState(systemTheme.matches);
  // This must come before the children's effects, which read colours from the style.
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
                {titleOf(name)}
              </a>
            ))}
          </nav>
        )}
      </header>
      <main data-view={route.view} aria-label={titleOf(route.view)}>
        <View key={route.view} route={route} />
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
    </Theme.Provider>
  );
}

const page = document.getElementById("page") as HTMLElement;
page.replaceChildren();
render(<App />, page);
