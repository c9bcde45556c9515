import type { Parameters } from "../content";
import { href } from "../route";
import { duration, percent } from "../units";
import { Prose } from "./controls";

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
  excerpt: { first: number; line: number; lines: string[] } | { missing: string } | null;
  links: { text: string; view: string; parameters: Parameters }[];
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
        {finding.place && <Source finding={finding} />}
        <p class="quiet">
          <Prose text={finding.evidence.join(" ")} />
        </p>
        <p class="links">
          {finding.links.map((link) => (
            <a key={link.text} href={href(link.view, link.parameters)}>
              {link.text}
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

function Source({ finding }: { finding: Finding }) {
  const { excerpt } = finding;
  return (
    <figure class="source">
      <figcaption>
        <code>{finding.place}</code>
        {finding.function && !finding.function.startsWith("<") && ` in ${finding.function}`}
        {excerpt && "missing" in excerpt && <span class="quiet"> · {excerpt.missing}</span>}
      </figcaption>
      {excerpt && "lines" in excerpt && (
        <pre>
          {excerpt.lines.map((text, offset) => {
            const line = excerpt.first + offset;
            const Tag = line === excerpt.line ? "mark" : "span";
            return (
              <Tag key={line} data-line={line}>
                {text}
                {"\n"}
              </Tag>
            );
          })}
        </pre>
      )}
    </figure>
  );
}
