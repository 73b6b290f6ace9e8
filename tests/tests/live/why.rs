//! `why` answers about a subject or the node, through the agent or by itself, and its exit code says how bad it is.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::thread::sleep;

use anyhow::{Context, Result};
use mountwatch_tests::pattern::{elements, forbid_mention, require, require_mention};
use mountwatch_tests::{Agent, Fuse, Hang, Launch, Node, Pod, PodVolume, call, settings};
use serde_json::json;

#[test]
fn each_kind_of_subject_selects_its_own_incident() -> Result<()> {
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let (hang, other, (healthy, _)) =
        (Hang::stopped(&node)?, Hang::unanswered(&node)?, PodVolume::on_fuse(&node)?);
    let incident = agent.expect_incident(hang.diagnosis())?;
    agent.expect_incident(other.diagnosis())?;
    let PodVolume { pod, volume, path } = &hang.site;

    let whole_node = agent.why(&node).answer(1)?;
    let both = [hang.diagnosis(), other.diagnosis()];
    require(&whole_node, json!({"schema": 1, "source": "agent", "degraded": [], "incidents": both}))?;
    for subject in [
        path.display().to_string(),
        hang.fuse.file().display().to_string(),
        hang.victim.pid.to_string(),
        hang.fuse.daemon.pid.to_string(),
        pod.uid.clone(),
        format!("pod/{}", pod.name),
        format!("pod/{}/{}", pod.namespace, pod.name),
        format!("{}/{}", pod.namespace, pod.name),
        format!("pv/{}", volume.name),
        incident["id"].as_str().context("no ID")?.to_owned(),
    ] {
        let answer = agent.why(&node).argument(&subject).answer(1).context(subject.clone())?;
        let ids: Vec<_> = elements(&answer["incidents"]).iter().map(|found| &found["id"]).collect();
        assert_eq!(ids, [&incident["id"]], "{subject}: {answer:#}");
    }
    for subject in [healthy.path.display().to_string(), format!("pod/{}", healthy.pod.name), "1".to_owned()] {
        require(&agent.why(&node).argument(&subject).answer(0).context(subject)?, json!({"incidents": []}))?;
    }
    for (typo, hint) in [("deployment/a/b/c", "pod/"), ("deploy/web", "pod/"), ("pdo/web", "NAMESPACE/POD")] {
        require_mention(agent.why(&node).argument(typo).refusal()?, hint)?;
    }

    let entries = fs::read_dir(node.outside(&agent.state_dir))?.flatten().flat_map(|entry| entry.metadata());
    let sockets: Vec<_> = entries.filter(|entry| entry.file_type().is_socket()).collect();
    assert!(
        matches!(&sockets[..], [socket] if socket.uid() == 0 && socket.mode() & 0o077 == 0),
        "{sockets:?}"
    );
    Ok(())
}

#[test]
fn the_id_of_an_incident_that_is_not_open_leads_to_the_journal() -> Result<()> {
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let (hang, other) = (Hang::stopped(&node)?, Hang::unanswered(&node)?);
    let (ended, lasting) =
        (agent.expect_incident(hang.diagnosis())?, agent.expect_incident(other.diagnosis())?);
    let (id, other_id) = (ended["id"].as_str().context("no ID")?, lasting["id"].as_str().context("no ID")?);
    hang.release()?;
    agent.expect_recovery(&ended)?;
    agent.terminate()?;
    let ask = |words: &[&str]| Launch::new(&node, words).state_dir(&agent.state_dir);

    let record = json!({"id": id, "closed_reason": "recovered"});
    require(&ask(&["why", id]).answer(0)?, json!({"incidents": [], "recorded_incidents": [record]}))?;
    let text = ask(&["why", id]).text().finish()?.stdout;
    ["recovered", &hang.site.pod.name].iter().try_for_each(|word| require_mention(&text, word))?;
    forbid_mention(&text, "kill")?;
    let history = ask(&["history", id, "--since=1ms"]).answer(0)?;
    require(&history, json!({"incidents": [record]}))?;
    forbid_mention(&history, other_id)?;
    let page = ask(&["report", id, "--file=-"]).finish()?.stdout;
    require_mention(&page, &hang.site.pod.name)?;
    forbid_mention(&page, other_id)?;

    // The agent stopped while this one held, which is no recovery.
    let unended = ask(&["why", other_id]).text().finish()?;
    assert!(unended.code == 2 && unended.stdout.contains("did not see it recover"), "{unended:#?}");
    for command in ["why", "history", "report"] {
        require_mention(ask(&[command, "0000000000000001"]).refusal()?, "incident")?;
    }
    Ok(())
}

#[test]
fn with_no_agent_it_scans_by_itself() -> Result<()> {
    let node = Node::start()?;
    PodVolume::on_fuse(&node)?;
    let calm = Launch::new(&node, &["why", "--calls", "off"]).text().finish()?;
    assert_eq!(calm.code, 0, "{calm:?}");
    ["thread", "mount", "calls"].iter().try_for_each(|word| require_mention(&calm.stdout, word))?;

    let hang = Hang::stopped(&node)?;
    sleep(settings::timeout());

    // A socket left by an agent that was killed must not stand in the way.
    let killed = Agent::run(&node)?;
    killed.kill()?;
    require(&killed.why(&node).answer(1)?, json!({"source": "self", "incidents": [hang.diagnosis()]}))
}

#[test]
fn the_text_fits_a_screen_and_its_commands_are_safe_to_paste() -> Result<()> {
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let hang = Hang::stopped(&node)?;
    node.actor("crowd")?.run(call::stat(&hang.site.path).on_threads(100))?;
    let pod = Pod::create(&node)?;
    let hostile = pod.directory(&node, "volumes/kubernetes.io~flex/it's;$(false)")?;
    Fuse::mount(&node, &hostile)?.daemon.kill()?;
    agent.expect_incident(json!({"victim_count": 101, "culprit": hang.fuse.daemon.json()}))?;
    let dead = agent.expect_incident(json!({"cause": "fuse-daemon-gone"}))?;

    let text = agent.why(&node).argument(&hang.site.pod.uid).text().finish()?;

    assert!(text.code == 1 && text.stdout.lines().count() <= 50, "{}", text.stdout);
    let cure = format!("kill -CONT {}", hang.fuse.daemon.pid);
    for wanted in ["fuse-daemon-stopped", &hang.fuse.daemon.name, &hang.site.pod.name, &cure] {
        require_mention(&text.stdout, wanted)?;
    }
    let mut commands = elements(&dead["remedy"]).iter().filter_map(|remedy| remedy["command"].as_str());
    let unmount =
        commands.find(|command| command.starts_with("umount")).with_context(|| format!("{dead:#}"))?;
    node.run(&["sh", "-c", unmount])?;
    assert_eq!(node.mounted_minor(&hostile)?, None);
    Ok(())
}
