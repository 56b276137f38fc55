//! A tree of drafted tokens.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Node {
    pub token: u32,
    /// None follows the last token of the history.
    pub parent: Option<usize>,
    /// From 1.
    pub depth: u32,
    /// That the whole path to here is accepted.
    pub probability: f32,
}

#[derive(Debug, Default)]
pub struct Tree {
    pub nodes: Vec<Node>,
}

impl Tree {
    pub fn child(&self, parent: Option<usize>, token: u32) -> Option<usize> {
        self.nodes.iter().position(|node| (node.parent, node.token) == (parent, token))
    }

    /// `chance` is the token's probability once its parent is accepted.
    pub fn add(&mut self, parent: Option<usize>, token: u32, chance: f32) -> usize {
        let (depth, before) =
            parent.map_or((0, 1.0), |parent| (self.nodes[parent].depth, self.nodes[parent].probability));
        self.nodes.push(Node { token, parent, depth: depth + 1, probability: before * chance.min(1.0) });
        self.nodes.len() - 1
    }

    /// The most probable nodes, best first. A parent always comes before its children.
    pub fn ranking(&self, most: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.nodes.len()).collect();
        order.sort_by(|&a, &b| self.nodes[b].probability.total_cmp(&self.nodes[a].probability));
        order.truncate(most);
        order
    }

    /// Of a ranked tree, the path that goes on with the most probable child each time.
    pub fn best_chain(&self) -> Self {
        let first_child = |parent| self.nodes.iter().position(|node| node.parent == parent);
        let path = std::iter::successors(first_child(None), |&node| first_child(Some(node)));
        let renumbered =
            |(place, node): (usize, usize)| Node { parent: place.checked_sub(1), ..self.nodes[node] };
        Self { nodes: path.enumerate().map(renumbered).collect() }
    }

    /// The most probable nodes as a tree, any first part of which is a tree too.
    pub fn best(&self, most: usize) -> Self {
        let order = self.ranking(most);
        let renumbered =
            |parent| order.iter().position(|&old| old == parent).expect("no child outranks its parent");
        Self {
            nodes: order
                .iter()
                .map(|&old| Node { parent: self.nodes[old].parent.map(renumbered), ..self.nodes[old] })
                .collect(),
        }
    }
}

/// Leaves so many nodes among trees that are each ranked: the most probable.
pub fn keep_best_nodes(trees: &mut [Tree], most: usize) {
    let nodes = trees
        .iter()
        .enumerate()
        .flat_map(|(number, tree)| tree.nodes.iter().map(move |node| (node.probability, number)));
    let mut nodes = Vec::from_iter(nodes);
    nodes.sort_by(|a, b| b.0.total_cmp(&a.0));
    nodes.iter().skip(most).for_each(|&(_, number)| _ = trees[number].nodes.pop());
}
