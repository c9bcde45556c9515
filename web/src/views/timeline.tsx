import { useContext, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { change, changeGradually, parameter } from "../address";
import { Readout } from "../parts/chart";
import { Choice, Lead, Notes, PhaseLegend, Reduction, Search, Switch } from "../parts/controls";
import { Theme } from "../parts/theme";
import { filter, selection, type Thing } from "../selection/thing";
import type { Timeline, TimelineStep } from "../timeline/data";
import { Brief, LongestGaps } from "../timeline/details";
import { closeUp, eventNamed, isWithin, layoutOf, revealing, timeline, zoomOf, zoomText } from "../timeline/finding";
import type { Layout } from "../timeline/layout";
import { RULER, type Scene } from "../timeline/paint";
import { Stage } from "../timeline/stage";
import { count, counted, duration } from "../units";

const HINT =
  "Scroll or pinch to zoom, drag to move, click to select. Keys: W and S zoom, A and D move, arrows select, F fits " +
  "the selection, L follows a launch, I goes to its details, 0 shows all.";

export function TimelineView({ view }: { view: Timeline }) {
  const layout = layoutOf(parameter("step")) ?? layoutOf(view.steps[0]?.key ?? "");
  if (!layout) return null;
  const { step } = layout;
  const choose = ({ key }: TimelineStep) => change({ step: key, zoom: "", select: "" });
  return (
    <>
      <div class="controls">
        <Choice label="Step" options={view.steps} chosen={step} choose={choose} />
        <Lead text={step.lead} />
      </div>
      <StepTimeline key={step.key} layout={layout} />
      <Notes notes={view.notes} />
      {step.left_out > 0 && (
        <Reduction file="perfetto.json.gz">
          {count(step.left_out)} events are left out
          {step.left_out_below_ns === null
            ? ", for lying too deep."
            : `: those of ${duration(step.left_out_below_ns)} or less, and any that lie too deep. Grey bars under a track show their share of its time.`}
        </Reduction>
      )}
      <LongestGaps />
    </>
  );
}

function emphasised(step: TimelineStep, text: string, within: Thing | null, onlyCritical: boolean) {
  const wanted = text.trim().toLowerCase();
  if (!wanted && !within && !onlyCritical) return null;
  const has = timeline.texts.map((each) => each.toLowerCase().includes(wanted));
  // A kernel's operator is not searched, or each call would be found again in all that it launched.
  const isSought = step.looks.map(
    (look) => (!within || isWithin(within, look)) && look.slice(1, 5).some((code) => has[code]),
  );
  return step.look.map((look, slice) => Number(isSought[look] && (!onlyCritical || !!step.critical?.[slice])));
}

function StepTimeline({ layout }: { layout: Layout }) {
  const { step } = layout;
  const scroller = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const stage = useRef<Stage>(null);
  const isDark = useContext(Theme);
  const [pointed, setPointed] = useState<number | null>(null);
  const [text, onlyCritical, linksAll] = [parameter("search"), !!parameter("critical"), !!parameter("launches")];
  const [shownIn, slice = null] = (selection()?.kind === "event" && eventNamed(selection()?.name ?? "")) || [];
  const selected = shownIn === layout ? slice : null;

  const emphasis = useMemo(() => emphasised(step, text, filter(), onlyCritical), [text, parameter("in"), onlyCritical]);
  const found = useMemo(() => layout.inOrderOfTime(emphasis ?? []), [emphasis]);
  const scene = useMemo((): Scene => {
    const own = selected === null ? [] : step.launch[selected] === -1 ? layout.launchedWithin(selected) : [selected];
    const linked = linksAll ? [...layout.launched.values()].flat() : own;
    return { layout, texts: timeline.texts, emphasis, selected, linked };
  }, [emphasis, selected, linksAll]);
  useLayoutEffect(() => {
    if (!scroller.current || !canvas.current) return;
    stage.current ??= new Stage(scroller.current, canvas.current, scene, (range) =>
      changeGradually({ zoom: zoomText(layout, range) }),
    );
    stage.current.show(scene);
  }, [scene, isDark]);
  useLayoutEffect(() => stage.current?.cover(zoomOf(layout)), [parameter("zoom")]);
  useLayoutEffect(() => () => stage.current?.close(), []);

  const select = (next: number) => {
    setPointed(null);
    changeGradually(revealing(layout, next));
  };
  const fit = () => selected !== null && changeGradually(closeUp(layout, selected));
  const selectNextMatch = (event: Event) => {
    event.preventDefault();
    const next = found[found.indexOf(selected ?? -1) + 1] ?? found[0];
    if (next !== undefined) select(next);
  };
  const press = (event: KeyboardEvent) => {
    const go = (to: (slice: number) => number) => () =>
      step.look.length && select(selected === null ? 0 : to(selected));
    const launchOrWork = (from: number) =>
      step.launch[from] === -1 ? layout.launchedWithin(from)[0] : step.launch[from];
    const [closer, further] = [() => stage.current?.zoomBy(1.5), () => stage.current?.zoomBy(1 / 1.5)];
    const actions: Record<string, () => unknown> = {
      w: closer,
      "+": closer,
      "=": closer,
      s: further,
      "-": further,
      a: () => stage.current?.panBy(-0.2),
      d: () => stage.current?.panBy(0.2),
      0: () => changeGradually({ zoom: "" }),
      f: fit,
      i: () => document.getElementById("inspector")?.focus(),
      l: go((from) => launchOrWork(from) ?? from),
      arrowleft: go((from) => layout.beside(from, -1)),
      arrowright: go((from) => layout.beside(from, 1)),
      arrowup: go((from) => layout.aboveOrBelow(from, -1)),
      arrowdown: go((from) => layout.aboveOrBelow(from, 1)),
    };
    const action = actions[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  };
  const sliceAt = (event: MouseEvent) => stage.current?.sliceAt(event) ?? null;
  const click = (event: MouseEvent) => {
    const clicked = sliceAt(event);
    change(clicked === null ? { select: "" } : revealing(layout, clicked));
  };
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
          <button type="button" onClick={() => change({ zoom: "" })}>
            All
          </button>
        </fieldset>
        {step.critical && <Switch label="Only the critical path" name="critical" />}
        {layout.launched.size > 0 && <Switch label="All launches" name="launches" />}
        <form onSubmit={selectNextMatch}>
          {emphasis && <output class="quiet">{counted(found.length, "event")}</output>}
          <Search of="Events" text={text} set={(search) => changeGradually({ search })} />
        </form>
      </div>
      <div class="card timeline">
        <Readout hint={HINT}>{described !== null && <Brief layout={layout} slice={described} />}</Readout>
        <div ref={scroller} class="stage" tabindex={-1}>
          <div style={{ height: `${layout.height + RULER}px` }}>
            <canvas
              ref={canvas}
              tabindex={0}
              aria-label={`Timeline of ${count(step.look.length)} events. ${HINT}`}
              onKeyDown={press}
              onPointerDown={(event) => event.currentTarget.focus({ preventScroll: true })}
              onPointerMove={(event) => !event.buttons && setPointed(sliceAt(event))}
              onPointerLeave={() => setPointed(null)}
              onClick={click}
              onDblClick={fit}
            />
          </div>
        </div>
        <PhaseLegend />
      </div>
    </>
  );
}
