//! Samples routine traces according to `OTEL_TRACES_SAMPLER`. A trace with an incident is always exported.

use crate::model::Text;

/// Holds the fraction of routine traces that is exported.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampler(pub f64);

impl Sampler {
    /// The specification says to ignore an invalid value, with a warning.
    pub fn from_environment() -> Self {
        let [name, argument] = ["OTEL_TRACES_SAMPLER", "OTEL_TRACES_SAMPLER_ARG"]
            .map(|name| std::env::var(name).unwrap_or_default().trim().to_lowercase());
        Self::parse(&name, &argument).unwrap_or_else(|| {
            let (name, argument) = (Text::from(name), Text::from(argument));
            log::warn!(
                "OTEL_TRACES_SAMPLER `{name}` with `{argument}` is ignored: use always_on, always_off, or \
                 traceidratio with a number from 0 to 1"
            );
            Self(1.0)
        })
    }

    /// No trace has a parent elsewhere, so `parentbased_` changes nothing.
    fn parse(name: &str, argument: &str) -> Option<Self> {
        match (name.trim_start_matches("parentbased_"), argument) {
            ("" | "always_on", _) | ("traceidratio", "") => Some(Self(1.0)),
            ("always_off", _) => Some(Self(0.0)),
            ("traceidratio", ratio) => {
                ratio.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio)).map(Self)
            }
            _ => None,
        }
    }

    pub fn takes(self, trace_id: u128) -> bool {
        f64::from(trace_id as u32) < self.0 * 2_f64.powi(32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_names_give_their_share() {
        let share = |name, argument| Sampler::parse(name, argument).map(|sampler| sampler.0);
        assert_eq!(share("parentbased_traceidratio", "0.25"), Some(0.25));
        assert_eq!((share("always_off", ""), share("", "")), (Some(0.0), Some(1.0)));
        assert_eq!((share("traceidratio", "2"), share("xray", "")), (None, None));
        assert!(Sampler(1.0).takes(u128::MAX) && !Sampler(0.0).takes(0));
    }
}
