//! Checks what is kept of real command lines, and that no shape of text carries a credential out. Every credential
//! has `zq9`.

use super::*;

const TARGET: &str = "/var/lib/kubelet/pods/u-1/volumes/kubernetes.io~csi/pvc-1/mount";

const DOCUMENTS: [&str; 19] = [
    r#"{"secret":"zq9"}"#,
    r#"{"sk":"zq9","zq9":1,"data":"zq9"}"#,
    r#"{ "a": {"b": ["zq9"]}, "host": {"c": "zq9"} }"#,
    r#"{"sk":"zq9@zq9"}"#,
    r#"{"sk":"zq9:/zq9"#,
    r#"{"url":"https://zq9:zq9@h/zq9?zq9"}"#,
    r#"{\"sk\":\"zq9\"}"#,
    r#"["id","zq9"]"#,
    "{'sk': 'zq9'}",
    "['id','zq9']",
    "map[sk:zq9]",
    "<sk>zq9</sk>",
    "sk: zq9",
    "secret:zq9",
    "b,SecretKey:zq9",
    "password zq9",
    "%7B%22sk%22%3A%22zq9%22%7D",
    "sk%3dzq9",
    "eyJzq9",
];

fn line(words: Vec<Text>) -> String {
    words.iter().map(Text::to_string).collect::<Vec<_>>().join(" ").replace(TARGET, "DIR")
}

fn raw(command: &str) -> Vec<u8> {
    command.replace(' ', "\0").replace("DIR", TARGET).into_bytes()
}

#[track_caller]
fn assert_no_leak(outputs: impl IntoIterator<Item = String>) {
    let leaks: Vec<_> = outputs.into_iter().filter(|output| output.contains("zq9")).collect();
    assert!(leaks.is_empty(), "{leaks:#?}");
}

#[test]
fn a_document_loses_its_secrets_wherever_a_source_can_stand() {
    let placed = ["", "fs#", "host:/a/", "s3://host/"]
        .into_iter()
        .flat_map(|start| DOCUMENTS.map(|document| format!("{start}{document}")));
    assert_no_leak(placed.flat_map(|text| {
        [
            source(text.as_bytes()).to_string(),
            option(b"source", Some(text.as_bytes())).to_string(),
            line(options(format!("ro,fsname={text}").as_bytes())),
            line(arguments(format!("mount\0{text}\0/mnt").as_bytes())),
            line(unknown_arguments(format!("rclone\0mount\0{text}\0/mnt\0--url={text}").as_bytes())),
        ]
    }));
}

#[test]
fn a_json_source_keeps_its_host_and_bucket() {
    let kept = source(br#"{"Bucket":"photos","endpoint":"https://s3.example","secret":"zq9"}"#);
    assert_eq!(kept.as_str(), r#"{"Bucket":"photos","endpoint":"https://s3.example",<redacted>}"#);
}

#[test]
fn odd_but_harmless_sources_are_whole() {
    for text in [
        "tmpfs",
        "store:bucket",
        "keystore:/o'brien/my files",
        "[fd00::1]:/export",
        "http://[fd00::1]:9000/b",
        "etcd://a:2379,b:2379/jfs",
        "/dev/disk/by-path/ip-10.0.0.1:3260-iscsi-iqn.2003-01.example:disk-lun-0",
    ] {
        assert_eq!(source(text.as_bytes()).as_str(), text);
    }
    assert_eq!(source(b"redis://:z{q\"9@host/1").as_str(), "redis://<redacted>@host/1");
}

#[test]
fn a_url_that_was_cut_before_its_host_loses_its_password() {
    let mut long = format!("mount.x\0/{}\0https://zq9", "a".repeat(4075)).into_bytes();
    long.truncate(4096);
    assert_no_leak([source(b"redis://:zq9").to_string(), line(arguments(&long))]);
}

#[test]
fn the_kernel_and_drivers_may_quote_a_source() {
    let logged = [r#"{"a":"b","sk":"zq9 zq9"}"#, "{'sk': 'zq9'}", "id:zq9@host", "//id%zq9@host/share"]
        .map(|text| log_line(format!("{text}: Can't lookup blockdev").as_bytes()).to_string());
    assert!(logged.iter().all(|line| line.ends_with(": Can't lookup blockdev")), "{logged:?}");
    assert_no_leak(logged);
    let said = ["{'a':'b','secret':'zq9'}", "{a:b,secret:zq9}", r#"{"secret" : "zq9 zq9"}"#];
    assert_no_leak(said.map(|text| message(text).to_string()));
}

#[test]
fn command_lines_keep_hosts_buckets_and_settings() {
    for command in ["mount -t tmpfs tmpfs DIR", "mount -t tmpfs -o size=1m tmpfs DIR", "mount-s3 photos DIR"]
    {
        assert_eq!(line(arguments(&raw(command))), command);
    }
    for command in [
        "rclone mount Store:bucket/a DIR --vfs-cache-mode writes --url=http://host",
        "/usr/bin/rclone mount --allow-other :webdav: DIR --webdav-url http://host:80/ --webdav-pass zq9",
        "s3fs photos DIR -o url=https://s3.example,use_path_request_style,ssec=zq9",
        "sshfs zq9@host: DIR -o reconnect,port=22",
        "sshfs host:data DIR",
        "juicefs mount --no-syslog redis://zq9@host/1 DIR --cache-size=1024",
        "gcsfuse --implicit-dirs photos DIR",
        "tool --endpoint=https://zq9@host/zq9 --bucket photos --host=db:6379 zq9",
    ] {
        assert_eq!(line(unknown_arguments(&raw(command))), command.replace("zq9", "<redacted>"));
    }
}

#[test]
fn a_word_that_only_looks_like_a_bucket_or_a_host_is_dropped() {
    let commands = [
        "tool mount zq9 DIR",
        "rclone obscure zq9",
        "curl --data zq9 --data=zq9 --context zq9",
        "rclone --pass mount zq9 DIR",
        "s3fs --unknown zq9 DIR",
        "s3fs photos zq9 DIR",
        "s3fs AKID:zq9 DIR",
        "s3fs id:zq9:photos DIR",
        "mount -o password=a zq9 //host/share DIR",
        "tool --password=http://zq9 --secret-url http://zq9 --url id:zq9 --hook https://host/zq9",
        "tool --password --host zq9 --token --bucket=zq9",
    ];
    assert_no_leak(commands.map(|command| line(arguments(&raw(command)))));
    assert_no_leak([line(arguments(b"s3fs --password two zq9 /mnt"))]);
}

#[test]
fn a_daemon_keeps_its_mount_point_and_names_its_log() {
    for log in ["--log-file /l/a.log", "--log=/l/a.log", "-o ro,logfile=/l/a.log"] {
        let command = format!("s3fs photos /jfs/a {log} --sk /zq9");
        let kept = daemon_arguments(&raw(&command), &["/jfs/a".into()]);
        assert_eq!(log_argument(&kept), Some("/l/a.log".into()));
        assert_eq!(line(kept), command.replace("/zq9", "<redacted>"));
    }
    assert_eq!(log_argument(&daemon_arguments(&raw("x --pass --log /zq9 --log debug"), &[])), None);
}

#[test]
fn a_printed_request_a_password_flag_and_a_pem_key_lose_their_secrets() {
    for said in [
        r#"secrets:<key:"password" value:"hunter2" > denied"#,
        r#"secrets:{key:"a" value:"one hunter2"} denied"#,
        "{Name:SECRET_KEY Value:hunter2} denied",
        r#"{"name": "SECRET_KEY", "value": "hunter2"} denied"#,
        r#"{"name":"X","value":"hunter2"} denied"#,
        "sshpass -p hunter2 ssh h denied",
        "-----BEGIN PRIVATE KEY-----\nhunter2\n-----END PRIVATE KEY----- denied",
    ] {
        let kept = message(said).to_string();
        assert!(!kept.contains("hunter2") && kept.ends_with("denied"), "{kept}");
    }
    assert!(!log_line(b"postgres://user:hunter2@h/db?sslmode=x").as_str().contains("hunter2"));
    let harmless = "fsck -a /dev/sdb and iscsiadm -p 192.0.2.1:3260 failed";
    assert_eq!(message(harmless).as_str(), harmless);
}
