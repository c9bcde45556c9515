// The canvas, with its zoom and scroll. It redraws by itself, so that a gesture never renders the page.
import { pointer, select } from "d3-selection";
import { zoom, zoomIdentity, zoomTransform } from "d3-zoom";
import { ROW } from "./layout";
import { type Colours, paint, RULER, readColours, type Scene, type Viewport } from "./paint";

const NARROWEST_NS = 200;

export class Stage {
  private readonly zoom = zoom<HTMLCanvasElement, unknown>();
  private readonly observer = new ResizeObserver(() => this.resize());
  private colours: Colours;
  private width = 0;
  private frame = 0;

  constructor(
    private readonly scroller: HTMLElement,
    private readonly canvas: HTMLCanvasElement,
    private scene: Scene,
  ) {
    this.colours = readColours(canvas);
    let lastY = 0;
    const clientY = (event: MouseEvent | TouchEvent | null) =>
      event && "touches" in event ? event.touches[0]?.clientY : event?.clientY;
    this.zoom
      .scaleExtent([1, Math.max(this.span / NARROWEST_NS, 1)])
      .clickDistance(4)
      .on("start", ({ sourceEvent }) => {
        lastY = clientY(sourceEvent) ?? 0;
      })
      .on("zoom", ({ sourceEvent }) => {
        const y = clientY(sourceEvent) ?? lastY;
        if (sourceEvent?.type.endsWith("move")) scroller.scrollTop -= y - lastY;
        lastY = y;
        this.redraw();
      });
    select(canvas).call(this.zoom).on("dblclick.zoom", null);
    scroller.onscroll = () => this.redraw();
    this.observer.observe(scroller);
    this.resize();
  }

  close(): void {
    this.observer.disconnect();
    cancelAnimationFrame(this.frame);
  }

  show(scene: Scene): void {
    this.scene = scene;
    this.colours = readColours(this.canvas);
    this.redraw();
  }

  sliceAt(event: MouseEvent): number | null {
    const [[x, y], view] = [pointer(event, this.canvas), this.viewport()];
    const perPixel = (view.to - view.from) / view.width;
    return y < RULER ? null : this.scene.layout.at(view.from + x * perPixel, y - RULER + view.scrolled, 3 * perPixel);
  }

  /** Zooms around the selection if that is in view, and otherwise around the middle. */
  zoomBy(factor: number): void {
    const [{ layout, selected }, { from, to, width }] = [this.scene, this.viewport()];
    const share = selected === null ? -1 : ((layout.start(selected) + layout.end(selected)) / 2 - from) / (to - from);
    this.zoom.scaleBy(select(this.canvas), factor, [width * (share >= 0 && share <= 1 ? share : 0.5), 0]);
  }

  panBy(share: number): void {
    const { from, to } = this.viewport();
    this.cover(from + share * (to - from), to + share * (to - from));
  }

  cover(from: number, to: number): void {
    const scale = Math.max(this.span / Math.max(to - from, NARROWEST_NS), 1);
    const left = Math.max(0, Math.min((from + to) / 2 / this.span - 0.5 / scale, 1 - 1 / scale));
    this.zoom.transform(select(this.canvas), zoomIdentity.scale(scale).translate(-left * this.width, 0));
  }

  reset(): void {
    this.cover(0, this.span);
  }

  fit(slice: number): void {
    const [start, end] = [this.scene.layout.start(slice), this.scene.layout.end(slice)];
    this.cover(start - (end - start) / 4, end + (end - start) / 4);
    this.reveal(slice);
  }

  reveal(slice: number): void {
    const [{ layout }, { from, to, height, scrolled }] = [this.scene, this.viewport()];
    const [start, { top }] = [layout.start(slice), layout.rowOf(slice)];
    if (layout.end(slice) < from || start > to) this.cover(start - (to - from) / 2, start + (to - from) / 2);
    this.scroller.scrollTop = Math.max(top + RULER + 2 * ROW - height, Math.min(scrolled, top - 2 * ROW));
  }

  private get span(): number {
    return this.scene.layout.step.span_ns;
  }

  private viewport(): Viewport {
    const [{ k, x }, width] = [zoomTransform(this.canvas), this.width || 1];
    const from = (-x / k / width) * this.span;
    return {
      from,
      to: from + this.span / k,
      width,
      height: this.scroller.clientHeight,
      scrolled: this.scroller.scrollTop,
    };
  }

  private resize(): void {
    const [{ from, to }, { clientWidth, clientHeight }] = [this.viewport(), this.scroller];
    this.width = clientWidth;
    Object.assign(this.canvas.style, { width: `${clientWidth}px`, height: `${clientHeight}px` });
    this.canvas.width = clientWidth * devicePixelRatio;
    this.canvas.height = clientHeight * devicePixelRatio;
    const extent: [[number, number], [number, number]] = [
      [0, 0],
      [clientWidth, 0],
    ];
    this.zoom.extent(extent).translateExtent(extent);
    this.cover(from, to);
  }

  private redraw(): void {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      const [pen, view] = [this.canvas.getContext("2d", { alpha: false }), this.viewport()];
      pen?.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
      if (pen) paint(pen, this.scene, view, this.colours);
      Object.assign(this.canvas.dataset, { from: Math.round(view.from), to: Math.round(view.to) });
    });
  }
}
