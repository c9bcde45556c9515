// Where a step's rows lie, and which slice is where.
import type { TimelineStep, Track } from "./data";

export const ROW = 18;
export const HEADER = 24;

export interface Row {
  top: number;
  first: number;
  stop: number;
}

export class Layout {
  readonly rows: Row[] = [];
  readonly tracks: { track: Track; top: number; densityTop: number }[] = [];
  readonly height: number = 0;
  /** The slices that each slice launched. */
  readonly launched = new Map<number, number[]>();
  private readonly rowOfSlice: Uint32Array;

  constructor(readonly step: TimelineStep) {
    this.rowOfSlice = new Uint32Array(step.start.length);
    for (const track of step.tracks) {
      const top = this.height;
      this.height += HEADER;
      track.bounds.slice(1).forEach((stop, depth) => {
        const first = track.bounds[depth] ?? 0;
        this.rowOfSlice.fill(this.rows.length, first, stop);
        this.rows.push({ top: top + HEADER + depth * ROW, first, stop });
      });
      this.height += (track.bounds.length - 1) * ROW;
      this.tracks.push({ track, top, densityTop: this.height });
      this.height += (track.density ? ROW : 0) + 4;
    }
    step.launch.forEach((launch, slice) => {
      if (launch >= 0) this.launched.get(launch)?.push(slice) ?? this.launched.set(launch, [slice]);
    });
  }

  start = (slice: number) => this.step.start[slice] as number;
  end = (slice: number) => this.start(slice) + (this.step.length[slice] as number);
  rowOf = (slice: number) => this.rows[this.rowOfSlice[slice] as number] as Row;

  /** Finds the row's first slice from `from` on that ends after `time`, or else returns the row's stop. */
  endingAfter(row: Row, time: number, from = row.first): number {
    let [low, high] = [from, row.stop];
    while (low < high) {
      const middle = (low + high) >>> 1;
      if (this.end(middle) > time) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  nearest(row: Row, time: number): number {
    const after = Math.min(this.endingAfter(row, time), row.stop - 1);
    return after > row.first && time - this.end(after - 1) < this.start(after) - time ? after - 1 : after;
  }

  /** `slack` lets a slice thinner than the pointer be hit. */
  at(time: number, y: number, slack: number): number | null {
    const row = this.rows.find(({ top }) => y >= top && y < top + ROW);
    if (!row) return null;
    const slice = this.nearest(row, time);
    return time > this.start(slice) - slack && time < this.end(slice) + slack ? slice : null;
  }

  beside(slice: number, direction: number): number {
    const row = this.rowOf(slice);
    return Math.max(row.first, Math.min(row.stop - 1, slice + direction));
  }

  aboveOrBelow(slice: number, direction: number): number {
    const row = this.rows[(this.rowOfSlice[slice] as number) + direction];
    return row ? this.nearest(row, this.start(slice)) : slice;
  }

  /** Finds the device work that was launched on this slice's track while the slice ran. */
  launchedWithin(slice: number): number[] {
    const { bounds = [] } = this.trackOf(slice) ?? {};
    return [...this.launched].flatMap(([launch, work]) => {
      const isInside = this.start(launch) >= this.start(slice) && this.end(launch) <= this.end(slice);
      return isInside && launch >= slice && launch < (bounds.at(-1) ?? 0) ? work : [];
    });
  }

  trackOf(slice: number): Track | undefined {
    return this.step.tracks.find((track) => slice < (track.bounds.at(-1) ?? 0));
  }
}
