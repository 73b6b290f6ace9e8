//! What must hold for any report, as the browser lays it out: it is inert, legible, and fits the screen.

use std::net::TcpListener;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mountwatch_tests::pattern::elements;
use mountwatch_tests::wait;
use serde_json::{Value, json};

use crate::report_browser::Browser;

const DESKTOP: u32 = 1280;
const PHONE: u32 = 390;
const PAPER: u32 = 718;

/// WCAG's level AA, for small text.
const LEAST_CONTRAST: f64 = 4.5;

/// For each element with text of its own: that text, its colour, and the colour behind it.
const COLOURS: &str = "all('body *')
    .filter(each => [...each.childNodes].some(node => node.nodeType == Node.TEXT_NODE && node.data.trim()))
    .map(each => {
        let behind = each;
        while (getComputedStyle(behind).backgroundColor == 'rgba(0, 0, 0, 0)') behind = behind.parentElement;
        return [each.textContent, getComputedStyle(each).color, getComputedStyle(behind).backgroundColor];
    })";

const OVERFLOWING: &str = "all('body *')
    .filter(each => each.getBoundingClientRect().right > document.documentElement.clientWidth)
    .map(each => each.outerHTML)";

/// A browser drops what it does not understand without a word.
const UNKNOWN_STYLES: &str = "[...all('style')[0].textContent.matchAll(/([-a-z]+): ([^;{}]+);/g)]
    .filter(([, name, value]) => !CSS.supports(name, value))";

/// Opens the page and checks it in light, dark and print. Leaves it on a desktop's screen.
pub fn open(browser: &Browser, page: &Path) -> Result<()> {
    let requests = browser.open(page)?;
    ensure!(requests == [format!("file://{}", page.display())], "the page asked for {requests:?}");
    let console = browser.log("browser")?;
    ensure!(console.is_empty(), "the browser complains: {console:?}");
    require_none(
        browser,
        "all('script, img, [src], [onerror], a:not([href^=\"#\"])').map(each => each.outerHTML)",
    )?;
    require_none(browser, "all('a').filter(link => !all(link.hash).length).map(link => link.hash)")?;
    require_none(browser, UNKNOWN_STYLES)?;

    let looks = [
        ("screen", "dark", PHONE, true),
        ("print", "dark", PAPER, false),
        ("screen", "light", DESKTOP, false),
    ];
    for (media, scheme, width, is_dark) in looks {
        browser.emulate(media, scheme, width)?;
        let look = || {
            let background =
                luminance(&browser.evaluate("getComputedStyle(document.body).backgroundColor")?)?;
            ensure!(if is_dark { background < 0.1 } else { background > 0.8 }, "luminance {background}");
            ensure!(browser.evaluate("innerWidth")? == width, "the width is not emulated");
            let is_wider = "document.documentElement.scrollWidth > document.documentElement.clientWidth";
            require_none(browser, OVERFLOWING)?;
            ensure!(browser.evaluate(is_wider)? == false, "the page scrolls sideways");
            require_contrast(browser)
        };
        look().with_context(|| format!("{} in {media}, {scheme}, {width} px", page.display()))?;
    }
    Ok(())
}

/// Even markup that had got into the open page could load nothing.
pub fn require_policy(browser: &Browser) -> Result<()> {
    let server = TcpListener::bind("127.0.0.1:0")?;
    server.set_nonblocking(true)?;
    let image = json!(format!("<img src=http://{}/>", server.local_addr()?));
    browser.evaluate(&format!("document.body.insertAdjacentHTML('beforeend', {image})"))?;
    wait::until("the browser refuses the image", || {
        Ok(browser.log("browser")?.iter().any(|line| line.contains("Content Security Policy")))
    })?;
    ensure!(server.accept().is_err(), "the browser asked for the image");
    Ok(())
}

fn require_none(browser: &Browser, expression: &str) -> Result<()> {
    let found = browser.evaluate(expression)?;
    ensure!(found == json!([]), "{expression} gives {found:#}");
    Ok(())
}

fn require_contrast(browser: &Browser) -> Result<()> {
    let texts = browser.evaluate(COLOURS)?;
    ensure!(!elements(&texts).is_empty(), "the page has no text");
    for text in elements(&texts) {
        let (ink, paper) = (luminance(&text[1])? + 0.05, luminance(&text[2])? + 0.05);
        let contrast = ink.max(paper) / ink.min(paper);
        ensure!(contrast >= LEAST_CONTRAST, "a contrast of {contrast:.2}: {text}");
    }
    Ok(())
}

/// Of `rgb(R, G, B)`, as WCAG defines it.
fn luminance(colour: &Value) -> Result<f64> {
    let channels = colour.as_str().and_then(|text| text.strip_prefix("rgb(")?.strip_suffix(')'));
    let channels = channels.with_context(|| format!("{colour} is not opaque"))?.split(", ");
    let linear =
        |value: f64| if value <= 0.04045 { value / 12.92 } else { ((value + 0.055) / 1.055).powf(2.4) };
    let weighted = channels.zip([0.2126, 0.7152, 0.0722]);
    weighted.map(|(channel, weight)| Ok(linear(channel.parse::<f64>()? / 255.0) * weight)).sum()
}
