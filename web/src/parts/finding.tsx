import { href } from "../address";
import { content } from "../content";
import { hrefIn } from "../selection/leads";
import { Link } from "../selection/link";
import { idOf } from "../selection/thing";
import { isWithin, timeline } from "../timeline/finding";
import { duration, percent } from "../units";
import { Prose } from "./controls";
import { type Excerpt, Source } from "./source";

export interface Finding {
  kind: string;
  title: string;
  fix: string;
  change: string;
  evidence: string[];
  place: string | null;
  function: string | null;
  saving_ns: number;
  saving_low_ns: number;
  saving_high_ns: number;
  one_off_ns: number;
  one_off_low_ns: number;
  one_off_high_ns: number;
  basis: string;
  share: number;
  excerpt: Excerpt | null;
  /** These are the sorts of evidence that bear it out. */
  seen_in: string[];
}

export function FindingCard({ finding, isPerStep }: { finding: Finding; isPerStep: boolean }) {
  return (
    <article class="card finding" data-kind={finding.kind}>
      <Saving finding={finding} isPerStep={isPerStep} />
      <div class="cause">
        <h3>
          {finding.title} <code class="kind">{finding.kind}</code>
        </h3>
        <p class="fix">
          <b>Fix:</b> <Prose text={`${finding.fix} ${finding.change}`.trim()} />
        </p>
        {finding.place && (
          <Source {...finding}>
            <Link kind="line" name={finding.place} />
          </Source>
        )}
        <p class="quiet">
          <Prose text={finding.evidence.join(" ")} />
        </p>
        <p class="links">
          {evidenceOf(finding).map(([text, target]) => (
            <a key={text} href={target}>
              {text}
            </a>
          ))}
        </p>
      </div>
    </article>
  );
}

function Saving({ finding, isPerStep }: { finding: Finding; isPerStep: boolean }) {
  const once = finding.one_off_ns > 0 && `${duration(finding.one_off_ns)} once`;
  const isOnlyOnce = once && !finding.saving_ns;
  const low = isOnlyOnce ? finding.one_off_low_ns : finding.saving_low_ns;
  const high = isOnlyOnce ? finding.one_off_high_ns : finding.saving_high_ns;
  const whole = isPerStep ? "a mean step" : "the capture";
  return (
    <div class="saving">
      <span class="quiet">Save about</span>
      <b>{isOnlyOnce ? once : duration(finding.saving_ns)}</b>
      {once && !isOnlyOnce && <span>a step, and {once}</span>}
      <span>
        {percent(finding.share)} of {once ? "all steps' time" : whole}
      </span>
      <span class="quiet">
        {finding.basis}, {duration(low)} to {duration(high)}
      </span>
    </div>
  );
}

function evidenceOf({ place, seen_in }: Finding): [text: string, href: string][] {
  const line = place && content.connections ? ({ kind: "line", name: place } as const) : null;
  const ofLine = (view: string) => line && hrefIn(view, line);
  // Finding the line's longest event would lay a timeline out, and hold up the first screen.
  const step = line && timeline.steps.find(({ looks }) => looks.some((look) => isWithin(line, look)));
  const whole = (view: string, by = "") => view in content.views && href(view, { by });
  const has = (evidence: string) => seen_in.includes(evidence);
  const links = {
    "What was tried here": ofLine("trials"),
    "The ranks side by side": has("collectives") ? whole("ranks", "Collectives") : has("ranks") && whole("ranks"),
    "What torch.compile did": has("compile") && (ofLine("compile") ?? whole("compile")),
    "This line in the flame graph": has("stacks") && ofLine("python"),
    "The operators of this line": has("operators") && ofLine("operators"),
    "This line on the timeline": step && href("timeline", { step: step.key, in: idOf(line) }),
    "A step on the timeline": !step && whole("timeline"),
    "Every step's time": has("steps") && whole("steps"),
    "This line on the roofline": has("roofline") && ofLine("roofline"),
  };
  return Object.entries(links).flatMap(([text, target]) => (target ? [[text, target]] : []));
}
