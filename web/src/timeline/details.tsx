// What is said of an event or a gap: in brief under the pointer, and in full once it is selected.
import type { ComponentChildren } from "preact";
import { href, hrefWith, titleOf } from "../address";
import { content } from "../content";
import { Swatch } from "../parts/controls";
import { Quoted } from "../parts/source";
import { followFirstLink } from "../parts/table";
import { phaseColour } from "../parts/theme";
import { Link, Wrapping } from "../selection/link";
import { count, duration, moment, percent, sum } from "../units";
import type { Gap } from "./data";
import { closeUp, eventNamed, layoutOf, revealing, thingsOf, timeline } from "./finding";
import type { Layout } from "./layout";

interface Props {
  layout: Layout;
  slice: number;
}

const CAUSES = [
  "the host had not launched the next work",
  "the host had waited in a sync, and so was not ahead",
  "the next work was launched, but had not started",
  "the next work's launch is not in the capture",
];

const nameOf = ({ layout, slice }: Props) => timeline.texts[layout.lookOf(slice)[1]] ?? "";
const lengthOf = ({ layout, slice }: Props) => layout.end(slice) - layout.start(slice);
const phaseOf = ({ layout, slice }: Props) => content.phases[layout.lookOf(slice)[0]];

function causesOf([, , ...parts]: Gap): [cause: string, ns: number][] {
  const named = parts.map((ns, at): [string, number] => [CAUSES[at] ?? "", ns]);
  return named.filter(([, ns]) => ns > 0).sort((one, other) => other[1] - one[1]);
}

/** The things of the innermost events that the host was in for most of a gap. */
function meanwhile(layout: Layout, gap: number) {
  const things = layout.during(gap).flatMap((slice) => thingsOf(layout.lookOf(slice)));
  const firsts = things.filter((thing, at) => things.findIndex(({ kind }) => kind === thing.kind) === at);
  return firsts.filter(({ name }) => name !== "ProfilerStep*");
}

export function eventTitle(name: string): string {
  const [layout, slice = 0] = eventNamed(name) ?? [];
  if (!layout) return "Unknown event";
  return layout.gaps.has(slice) ? `Gap on GPU ${layout.trackOf(slice)?.number}` : nameOf({ layout, slice });
}

export function Brief(props: Props) {
  const { layout, slice } = props;
  const gap = layout.gaps.get(slice);
  const things = gap ? meanwhile(layout, slice) : thingsOf(layout.lookOf(slice));
  const phase = phaseOf(props);
  return (
    <>
      <b class="clipped">{nameOf(props)}</b>
      <span>
        {duration(lengthOf(props))} at {moment(layout.start(slice))}
      </span>
      {gap && <span>{causesOf(gap)[0]?.[0]}</span>}
      {phase && <Swatch colour={phaseColour(phase)}>{phase}</Swatch>}
      {things.map(({ kind, name }) => name !== nameOf(props) && <code key={kind}>{name}</code>)}
    </>
  );
}

function Fact({ title, children }: { title: string; children: ComponentChildren }) {
  return (
    <div>
      <dt class="quiet">{title}</dt>
      <dd>{children}</dd>
    </div>
  );
}

function EventLink({ layout, slice, children }: Props & { children?: ComponentChildren }) {
  return <a href={hrefWith(revealing(layout, slice))}>{children ?? <Wrapping text={nameOf({ layout, slice })} />}</a>;
}

export function EventDetails({ name }: { name: string }) {
  const [layout, slice = 0] = eventNamed(name) ?? [];
  if (!layout) return <p class="quiet">This page holds no such event.</p>;
  const { step } = layout;
  const [gap, phase, detail] = [
    layout.gaps.get(slice),
    phaseOf({ layout, slice }),
    timeline.texts[layout.lookOf(slice)[2]],
  ];
  const things = gap ? meanwhile(layout, slice) : thingsOf(layout.lookOf(slice));
  const line = things.find(({ kind }) => kind === "line");
  const [launch = -1, work, around] = [step.launch[slice], layout.launchedWithin(slice), layout.around(slice)];
  return (
    <>
      <dl class="figures">
        <Fact title="Length">{duration(lengthOf({ layout, slice }))}</Fact>
        <Fact title="Start">{moment(layout.start(slice))}</Fact>
        {phase && (
          <Fact title="Phase">
            <Swatch colour={phaseColour(phase)}>{phase}</Swatch>
          </Fact>
        )}
        {step.critical && !gap && <Fact title="Critical path">{step.critical[slice] ? "on it" : "off it"}</Fact>}
        {gap &&
          causesOf(gap).map(([cause, ns]) => (
            <Fact key={cause} title={`Cause of ${duration(ns)}`}>
              {cause}
            </Fact>
          ))}
        {things.map((thing) => (
          <Fact key={thing.kind} title={gap ? `The host's ${thing.kind}` : titleOf(thing.kind)}>
            <Link {...thing} />
          </Fact>
        ))}
        {gap && gap[1] >= 0 && (
          <Fact title="Ended by">
            <EventLink layout={layout} slice={gap[1]} />
          </Fact>
        )}
        {launch >= 0 && (
          <Fact title={`Launched ${duration(Math.max(layout.start(slice) - layout.start(launch), 0))} earlier by`}>
            <EventLink layout={layout} slice={launch} />
          </Fact>
        )}
        {work[0] !== undefined && (
          <Fact title="Launches">
            <EventLink layout={layout} slice={work[0]}>
              {count(work.length)} on the GPU, for {duration(sum(work.map((each) => step.length[each] ?? 0)))}
            </EventLink>
          </Fact>
        )}
        {around !== null && (
          <Fact title="Inside">
            <EventLink layout={layout} slice={around} />
          </Fact>
        )}
      </dl>
      {line && <Quoted place={line.name} />}
      {detail && <code class="quiet">{detail}</code>}
    </>
  );
}

export function LongestGaps() {
  const gaps = timeline.longest_gaps.flatMap(({ step, device, start_ns }) => {
    const layout = layoutOf(step);
    const isIt = ([slice]: Gap) => layout?.start(slice) === start_ns && layout.trackOf(slice)?.number === device;
    const gap = layout?.step.gaps.find(isIt);
    return layout && gap ? { layout, slice: gap[0], gap } : [];
  });
  return gaps.length ? (
    <section aria-label="Longest gaps">
      <h2>The longest gaps on the GPU</h2>
      <div class="card scrolls">
        <table>
          <thead>
            <tr>
              {["Length", "Where", "Main cause", "Phase", "The host was in"].map((title) => (
                <th key={title}>{title}</th>
              ))}
            </tr>
          </thead>
          <tbody>
            {gaps.map(({ gap, ...at }) => {
              const [[cause, ns] = ["", 0]] = causesOf(gap);
              return (
                <tr key={gap} onClick={followFirstLink}>
                  <td>
                    <a href={href("timeline", closeUp(at.layout, at.slice))}>{duration(lengthOf(at))}</a>
                  </td>
                  <td>{at.layout.step.title.split(":")[0]}</td>
                  <td class="of-text">
                    {cause} ({percent(ns / lengthOf(at))})
                  </td>
                  <td>{phaseOf(at) && <Swatch colour={phaseColour(phaseOf(at))}>{phaseOf(at)}</Swatch>}</td>
                  <td class="of-operator">
                    {meanwhile(at.layout, at.slice).flatMap((thing, n) => [
                      n > 0 && ", ",
                      <Link key={thing.kind} {...thing} />,
                    ])}
                  </td>
                </tr>
              );
            })}
          </tbody>
        </table>
      </div>
    </section>
  ) : null;
}
