import { useContext, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Noted } from "../content";
import { Readout } from "../parts/chart";
import { Choice, Lead, LineFilter, Notes, PhaseLegend, Reduction, Search, Switch } from "../parts/controls";
import { Theme } from "../parts/theme";
import { chosen, go, type Route } from "../route";
import type { TimelineStep } from "../timeline/data";
import { SliceDetails } from "../timeline/details";
import { Layout } from "../timeline/layout";
import { RULER, type Scene } from "../timeline/paint";
import { Stage } from "../timeline/stage";
import { count, counted, duration, sum } from "../units";

interface Timeline extends Noted {
  steps: TimelineStep[];
  texts: string[];
}

const HINT =
  "Scroll or pinch to zoom, drag to move, click to select. Keys: W and S zoom, A and D move, arrows select, F fits " +
  "the selection, L follows a launch, 0 shows all.";

export function TimelineView({ view, route }: { view: Timeline; route: Route }) {
  const [step, position] = chosen(view.steps, route.parameters.step);
  const choose = (next: number) => go(route, { step: String(next) });
  return step ? (
    <>
      <div class="controls">
        <Choice label="Step" options={view.steps} chosen={position} choose={choose} />
        <Lead text={step.lead} />
      </div>
      <Notes notes={view.notes} />
      <StepTimeline key={position} step={step} texts={view.texts} route={route} />
      {step.left_out > 0 && (
        <Reduction file="perfetto.json.gz">
          {count(step.left_out)} events are left out
          {step.left_out_below_ns === null
            ? ", for lying too deep."
            : `: those of ${duration(step.left_out_below_ns)} or less, and any that lie too deep. Grey bars under a track show their share of its time.`}
        </Reduction>
      )}
    </>
  ) : null;
}

function emphasised(step: TimelineStep, texts: string[], text: string, at: string | undefined, onlyCritical: boolean) {
  const wanted = text.trim().toLowerCase();
  if (!wanted && !at && !onlyCritical) return null;
  const holds = texts.map((each) => each.toLowerCase().includes(wanted));
  const isSought = step.looks.map(
    ([, name, place, ...others]) =>
      (!at || texts[place] === at) && [name, place, ...others].some((code) => holds[code]),
  );
  return step.look.map((look, slice) => Number(isSought[look] && (!onlyCritical || !!step.critical?.[slice])));
}

function StepTimeline({ step, texts, route }: { step: TimelineStep; texts: string[]; route: Route }) {
  const scroller = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const stage = useRef<Stage>(null);
  const isDark = useContext(Theme);
  const [text, setText] = useState("");
  const [onlyCritical, setOnlyCritical] = useState(false);
  const [linksAll, setLinksAll] = useState(false);
  const [selected, setSelected] = useState<number | null>(null);
  const [pointed, setPointed] = useState<number | null>(null);
  const { at } = route.parameters;

  const layout = useMemo(() => new Layout(step), [step]);
  const emphasis = useMemo(
    () => emphasised(step, texts, text, at, onlyCritical),
    [step, texts, text, at, onlyCritical],
  );
  const scene = useMemo((): Scene => {
    const own = selected === null ? [] : step.launch[selected] === -1 ? layout.launchedWithin(selected) : [selected];
    return { layout, texts, emphasis, selected, linked: linksAll ? [...layout.launched.values()].flat() : own };
  }, [layout, step, texts, emphasis, selected, linksAll]);
  useLayoutEffect(() => {
    if (scroller.current && canvas.current) stage.current ??= new Stage(scroller.current, canvas.current, scene);
    stage.current?.show(scene);
  }, [scene, isDark]);
  useLayoutEffect(() => {
    if (emphasis?.includes(1)) stage.current?.reveal(emphasis.indexOf(1));
    return () => stage.current?.close();
  }, []);

  const select = (slice: number) => {
    setSelected(slice);
    setPointed(null);
    stage.current?.reveal(slice);
  };
  const follow = (slice: number) => {
    select(slice);
    canvas.current?.focus({ preventScroll: true });
  };
  const selectNextMatch = (event: Event) => {
    event.preventDefault();
    const later = emphasis?.indexOf(1, (selected ?? -1) + 1) ?? -1;
    const next = later < 0 ? (emphasis?.indexOf(1) ?? -1) : later;
    if (next >= 0) select(next);
  };
  const press = (event: KeyboardEvent) => {
    const go = (to: (slice: number) => number) => () =>
      step.start.length && select(selected === null ? 0 : to(selected));
    const [closer, further] = [() => stage.current?.zoomBy(1.5), () => stage.current?.zoomBy(1 / 1.5)];
    const actions: Record<string, () => unknown> = {
      w: closer,
      "+": closer,
      "=": closer,
      s: further,
      "-": further,
      a: () => stage.current?.panBy(-0.2),
      d: () => stage.current?.panBy(0.2),
      0: () => stage.current?.reset(),
      f: () => selected !== null && stage.current?.fit(selected),
      l: go((slice) => (step.launch[slice] === -1 ? layout.launchedWithin(slice)[0] : step.launch[slice]) ?? slice),
      arrowleft: go((slice) => layout.beside(slice, -1)),
      arrowright: go((slice) => layout.beside(slice, 1)),
      arrowup: go((slice) => layout.aboveOrBelow(slice, -1)),
      arrowdown: go((slice) => layout.aboveOrBelow(slice, 1)),
      escape: () => setSelected(null),
    };
    const action = actions[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  };
  const sliceAt = (event: MouseEvent) => stage.current?.sliceAt(event) ?? null;
  const described = pointed ?? selected;
  return (
    <>
      <div class="controls">
        <fieldset class="choice" aria-label="Zoom">
          <button type="button" aria-label="Zoom in" onClick={() => stage.current?.zoomBy(2)}>
            +
          </button>
          <button type="button" aria-label="Zoom out" onClick={() => stage.current?.zoomBy(0.5)}>
            −
          </button>
          <button type="button" onClick={() => stage.current?.reset()}>
            All
          </button>
        </fieldset>
        {step.critical && <Switch label="Only the critical path" isOn={onlyCritical} set={setOnlyCritical} />}
        {layout.launched.size > 0 && <Switch label="All launches" isOn={linksAll} set={setLinksAll} />}
        <LineFilter route={route} />
        <form onSubmit={selectNextMatch}>
          {emphasis && <output class="quiet">{counted(sum(emphasis), "event")}</output>}
          <Search text={text} set={setText} />
        </form>
      </div>
      <div class="card timeline">
        <Readout hint={HINT}>
          {described !== null && <SliceDetails layout={layout} texts={texts} slice={described} select={follow} />}
        </Readout>
        <div ref={scroller} class="stage" tabindex={-1}>
          <div style={{ height: `${layout.height + RULER}px` }}>
            <canvas
              ref={canvas}
              tabindex={0}
              aria-label={`Timeline of ${count(step.start.length)} events. ${HINT}`}
              onKeyDown={press}
              onPointerDown={(event) => event.currentTarget.focus({ preventScroll: true })}
              onPointerMove={(event) => !event.buttons && setPointed(sliceAt(event))}
              onPointerLeave={() => setPointed(null)}
              onClick={(event) => setSelected(sliceAt(event))}
              onDblClick={() => selected !== null && stage.current?.fit(selected)}
            />
          </div>
        </div>
        <PhaseLegend />
      </div>
    </>
  );
}
