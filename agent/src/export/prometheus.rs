//! Formats metrics as Prometheus text, with the same names that Prometheus gives them over OTLP.

use super::metric::{Data, Labels, Metric};
use crate::model::Text;
use std::fmt::Display;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn text(metrics: &[Metric], node: &Text) -> String {
    let mut out = String::new();
    for metric in metrics {
        let unit = match metric.unit {
            "s" => "_seconds",
            "By" => "_bytes",
            _ => "",
        };
        let (kind, end) = match metric.data {
            Data::Counter(_) => ("counter", "_total"),
            Data::Gauge(_) => ("gauge", ""),
            Data::Histogram(_) => ("histogram", ""),
        };
        let name = format!("{}{unit}{end}", metric.name.replace('.', "_"));
        out += &format!("# HELP {name} {}\n# TYPE {name} {kind}\n", metric.help);
        let mut line = |end: &str, labels: &str, value: &dyn Display| {
            out += &format!("{name}{end}{{{labels}}} {value}\n")
        };
        match &metric.data {
            Data::Counter(points) => {
                points.iter().for_each(|point| line("", &labels(node, &point.labels), &point.value))
            }
            Data::Gauge(points) => {
                points.iter().for_each(|point| line("", &labels(node, &point.labels), &point.value))
            }
            Data::Histogram(points) => {
                for point in points {
                    let (labels, mut total) = (labels(node, &point.labels), 0);
                    let bounds = point.value.bounds.iter().map(f64::to_string).chain(["+Inf".to_owned()]);
                    for (bound, count) in bounds.zip(&point.value.counts) {
                        total += count;
                        line("_bucket", &format!("{labels},le=\"{bound}\""), &total);
                    }
                    line("_sum", &labels, &point.value.sum);
                    line("_count", &labels, &total);
                }
            }
        }
    }
    out
}

fn labels(node: &Text, labels: &Labels) -> String {
    let pair = |name: &str, value: &str| {
        let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        format!("{}=\"{value}\"", name.replace('.', "_"))
    };
    labels.iter().fold(pair("node", &node.to_string()), |all, (name, value)| all + "," + &pair(name, value))
}

#[cfg(test)]
mod tests {
    use super::{super::metric::*, *};

    #[test]
    fn buckets_add_up_and_a_label_cannot_end_its_line() {
        let point = Point {
            labels: vec![("k8s.volume.name", "a\"} 1\nb\\".to_owned())],
            start: Default::default(),
            value: Distribution { bounds: &[0.5], counts: vec![2, 1], sum: 3.5 },
        };
        let metric = Metric { name: "a.b", unit: "s", help: "Help.", data: Data::Histogram(vec![point]) };
        let labels = r#"node="n",k8s_volume_name="a\"} 1\nb\\""#;
        assert_eq!(
            text(&[metric], &"n".into()),
            format!(
                "# HELP a_b_seconds Help.\n# TYPE a_b_seconds histogram\na_b_seconds_bucket{{{labels},le=\"0.5\"}} 2\n\
                 a_b_seconds_bucket{{{labels},le=\"+Inf\"}} 3\na_b_seconds_sum{{{labels}}} 3.5\na_b_seconds_count{{{labels}}} 3\n"
            )
        );
    }
}
