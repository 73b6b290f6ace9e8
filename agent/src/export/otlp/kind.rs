//! Declares the three OTLP signals and their names.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Traces,
    Logs,
    Metrics,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Traces, Self::Logs, Self::Metrics];

    pub fn name(self) -> &'static str {
        match self {
            Self::Traces => "traces",
            Self::Logs => "logs",
            Self::Metrics => "metrics",
        }
    }

    /// Returns the `what` of a `lost` event.
    pub fn loss(self) -> &'static str {
        if self == Self::Traces { "spans" } else { self.name() }
    }

    /// Returns the variable that turns this signal off.
    pub fn switch(self) -> String {
        format!("OTEL_{}_EXPORTER", self.name().to_uppercase())
    }

    pub fn grpc_path(self) -> &'static str {
        match self {
            Self::Traces => "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
            Self::Logs => "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
            Self::Metrics => "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
        }
    }
}
