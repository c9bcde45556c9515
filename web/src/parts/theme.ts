import { createContext } from "preact";
import { useEffect, useState } from "preact/hooks";
import { content } from "../content";

/** Whether the page is dark. Only a canvas needs to know. */
export const Theme = createContext(false);

const systemTheme = matchMedia("(prefers-color-scheme: dark)");
const KEY = "stepscope-theme";

/** A viewer that sandboxes the page throws at any use of its storage. The choice then lasts until a reload. */
function stored(theme?: string): string | null {
  try {
    if (theme) localStorage.setItem(KEY, theme);
    return localStorage.getItem(KEY);
  } catch {
    return theme ?? null;
  }
}

/** The theme is the visitor's and not the view's, so the browser keeps it and the address does not. */
export function useTheme(): [isDark: boolean, change: () => void] {
  const [choice, choose] = useState(() => stored());
  const [prefersDark, prefer] = useState(systemTheme.matches);
  const isDark = choice ? choice === "dark" : prefersDark;
  // This must come before the children's effects, which read colours from the style.
  document.documentElement.style.colorScheme = isDark ? "dark" : "light";
  useEffect(() => {
    systemTheme.onchange = (event) => prefer(event.matches);
  }, []);
  return [isDark, () => choose(stored(isDark ? "light" : "dark"))];
}

export function phaseColour(phase: string | null | undefined): string {
  return phase && content.phases.includes(phase) ? `var(--phase-${phase})` : "var(--no-phase)";
}

export const categoryColour = (category: string) => `var(--category-${category})`;
