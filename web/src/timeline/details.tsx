import { content } from "../content";
import { Swatch } from "../parts/controls";
import { phaseColour } from "../parts/theme";
import { count, duration, sum } from "../units";
import type { Look } from "./data";
import type { Layout } from "./layout";

interface Props {
  layout: Layout;
  texts: string[];
  slice: number;
  select: (slice: number) => void;
}

export function SliceDetails({ layout, texts, slice, select }: Props) {
  const { step } = layout;
  const lookOf = (each: number) => step.looks[step.look[each] as number] as Look;
  const [phase, ...codes] = lookOf(slice);
  const [name, place, module, detail] = codes.map((code) => texts[code]);
  const launch = step.launch[slice] ?? -1;
  const work = layout.launchedWithin(slice);
  return (
    <>
      <b class="clipped">{name}</b>
      <span>
        {duration(layout.end(slice) - layout.start(slice))}
        {layout.start(slice) > 0 && ` at ${duration(layout.start(slice))}`}
      </span>
      {phase >= 0 && <Swatch colour={phaseColour(content.phases[phase])}>{content.phases[phase]}</Swatch>}
      {!!step.critical?.[slice] && <span>on the critical path</span>}
      {place && <code>{place}</code>}
      {module && <span>in {module}</span>}
      {launch >= 0 && (
        <button type="button" onClick={() => select(launch)}>
          Launched {duration(Math.max(layout.start(slice) - layout.start(launch), 0))} earlier by{" "}
          {texts[lookOf(launch)[1]]}
        </button>
      )}
      {work[0] !== undefined && (
        <button type="button" onClick={() => select(work[0] as number)}>
          Launches {count(work.length)} on the GPU, for {duration(sum(work.map((each) => step.length[each] ?? 0)))}
        </button>
      )}
      {detail && (
        <code class="clipped quiet" title={detail}>
          {detail}
        </code>
      )}
    </>
  );
}
