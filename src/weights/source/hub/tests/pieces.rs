//! Downloads over several connections.

use super::*;

/// Starts a hub whose weights of 1,000 bytes come in five pieces.
fn in_pieces() -> MockHub {
    let mut hub = MockHub::start();
    hub.client.settings.smallest_piece_bytes = 200;
    hub.open(HubFiles::Text).unwrap();
    hub
}

fn piece(hub: &MockHub, start: usize) -> PathBuf {
    hub.partial_weights().with_extension(format!("from-{start}.incomplete"))
}

/// Lists the ranges that storage was asked for.
fn ranges(hub: &MockHub) -> Vec<String> {
    let range = |request: &String| Some(request.split_once("range: bytes=")?.1.lines().next()?.to_owned());
    let mut ranges: Vec<_> =
        hub.state().requests.iter().filter(|it| it.contains("/storage/")).filter_map(range).collect();
    ranges.sort();
    ranges
}

#[track_caller]
fn assert_fetches_and_leaves_nothing(hub: &MockHub) {
    hub.assert_fetches(WEIGHTS_FILE);
    for entry in fs::read_dir(hub.cached("blobs")).unwrap() {
        assert_eq!(entry.unwrap().path().extension(), None);
    }
}

#[test]
fn each_byte_is_asked_for_once_and_reported() {
    let hub = in_pieces();
    let mut reports = Vec::new();
    hub.client.open(ID, HubFiles::All, &mut |progress| reports.push(progress.done), &|_| ()).unwrap();
    assert_eq!(ranges(&hub), ["0-199", "200-399", "400-599", "600-799", "800-999"]);
    assert!(reports.is_sorted() && reports.last() == Some(&1000), "{reports:?}");
    assert_fetches_and_leaves_nothing(&hub);
}

#[test]
fn every_piece_resumes_where_it_stopped() {
    let (hub, bytes) = (in_pieces(), weights(1000));
    fs::write(hub.partial_weights(), &bytes[..250]).unwrap();
    fs::write(piece(&hub, 400), &bytes[400..600]).unwrap();
    fs::write(piece(&hub, 800), &bytes[800..830]).unwrap();
    assert_fetches_and_leaves_nothing(&hub);
    assert_eq!(ranges(&hub), ["250-399", "600-799", "830-999"]);

    // This run had ended while it appended the second piece.
    let hub = in_pieces();
    fs::write(hub.partial_weights(), &bytes[..250]).unwrap();
    fs::write(piece(&hub, 200), &bytes[200..400]).unwrap();
    assert_fetches_and_leaves_nothing(&hub);
    assert_eq!(ranges(&hub), ["400-599", "600-799", "800-999"]);
}

#[test]
fn hang_ups_and_refusals_cost_only_their_own_requests() {
    let hub = in_pieces();
    hub.state().cut = Some(100);
    hub.state().faults = vec![("/storage/", "503 Service Unavailable"); 8];
    assert_fetches_and_leaves_nothing(&hub);
    assert_eq!(hub.asked("/storage/"), 8 + 10);

    let hub = in_pieces();
    hub.state().faults = vec![("/storage/", "503 Service Unavailable"); 100];
    assert!(message(hub.open(HubFiles::All)).contains("answered 503"));
}

#[test]
fn a_server_without_ranges_gets_one_connection() {
    let hub = in_pieces();
    hub.state().ignores_ranges = true;
    fs::write(piece(&hub, 400), [7; 10]).unwrap();
    assert_fetches_and_leaves_nothing(&hub);
}

#[test]
fn a_damaged_piece_never_gets_a_final_name() {
    let hub = in_pieces();
    hub.state().corrupts = true;
    assert!(message(hub.open(HubFiles::All)).contains("checksum"));
    hub.state().corrupts = false;
    fs::write(piece(&hub, 600), [7; 300]).unwrap();
    assert_fetches_and_leaves_nothing(&hub);
}
